env: {{ env "FULL" }}|{{ env "EMPTY" }}|{{ env "UNSET" }}|{{ env "" }}|{{ env "node.class" }}|{{ env "meta.rack" }}|{{ env "attr.kernel.name" }}|{{ env "NOMAD_TASK_NAME" }}
envOrDefault: {{ envOrDefault "FULL" "d" }}|{{ envOrDefault "EMPTY" "d" }}|{{ envOrDefault "UNSET" "d" }}
mustEnv: {{ mustEnv "FULL" }}
key: {{ key "app/mode" }}|{{ key "/app/db/host" }}|{{ key "app/empty" }}|{{ key "top" }}|{{ key "app/spaced" | printf "%q" }}|{{ key (env "UNSET") }}
keyExists: {{ keyExists "app/mode" }}|{{ keyExists "app/empty" }}|{{ keyExists "app/none" }}|{{ keyExists "none/none" }}|{{ keyExists "app" }}|{{ keyExists (env "UNSET") }}|{{ keyExists (print "a b" "/c") }}
keyOrDefault: {{ keyOrDefault "app/mode" "d" }}|{{ keyOrDefault "app/empty" "d" }}|{{ keyOrDefault "app/none" "d" }}|{{ keyOrDefault "none/none" "d" }}|{{ keyOrDefault (env "UNSET") "d" }}|{{ keyOrDefault (print "a b" "/c") "d" }}
ls: {{ range ls "app" }}{{ .Path }},{{ .Key }}={{ .Value | printf "%q" }} {{ end }}|{{ range ls "/app/db/" }}{{ .Path }},{{ .Key }} {{ end }}|{{ len (ls "none") }}|{{ len (ls "deep") }}|{{ len (ls (env "UNSET")) }}
safeLs: {{ range safeLs "app/db" }}{{ .Key }}={{ .Value }} {{ end }}|{{ len (safeLs (env "UNSET")) }}
tree: {{ range tree "app" }}{{ .Path }},{{ .Key }}={{ .Value | printf "%q" }} {{ end }}|{{ range tree "deep/" }}{{ .Key }}{{ end }}|{{ len (tree "none") }}|{{ len (tree (env "UNSET")) }}
safeTree: {{ range safeTree "deep" }}{{ .Key }}={{ .Value }}{{ end }}
nomadVar: {{ with nomadVar "site/db" }}{{ .user }}|{{ .empty }}|{{ .none }}|{{ .user.Value }}|{{ .empty.Value }}|{{ .none.Value }}|{{ index . "user" }}|{{ index . "none" }}|{{ len . }}|{{ . }}{{ end }}|{{ with nomadVar (env "UNSET") }}x{{ end }}
nomadVar's methods: {{ with nomadVar "site/db" }}{{ .Keys }}|{{ .Values }}|{{ range .Tuples }}{{ .K }}={{ .V }}{{ if .V }}!{{ end }} {{ end }}|{{ .ItemsMap | toJSON }}|{{ range $k, $v := . }}{{ $k }}={{ $v }} {{ end }}{{ end }}
nomadVar's truth: {{ with nomadVar "site/db" }}{{ if .empty }}y{{ else }}n{{ end }}{{ if .none }}y{{ else }}n{{ end }}{{ if .none.Value }}y{{ else }}n{{ end }}|{{ or .none "d" }}|{{ .none | sprig_default "d" }}|{{ .none.Value | sprig_default "d" }}{{ end }}
nomadVar encoded: {{ with nomadVar "site/db" }}{{ .password | toJSON }}|{{ .none | toJSON }}|{{ toJSON . }}|{{ printf "%s,%v,%q" .user .none .empty }}|{{ .password | sprig_quote }}|{{ .none | sprig_quote }}{{ end }}
nomadVarExists: {{ nomadVarExists "site/db" }}|{{ nomadVarExists "site/none" }}|{{ nomadVarExists (env "UNSET") }}
nomadService: {{ range nomadService "native" }}{{ .Name }} {{ .Address }}:{{ .Port }} {{ .Tags }} {{ .JobID }}{{ end }}|{{ len (nomadService "b.native") }}|{{ len (nomadService "z.native") }}|{{ len (nomadService "none") }}|{{ len (nomadService 2 "k" "native") }}|{{ len (nomadService "status-500") }}
nomadServices: {{ range nomadServices }}{{ if eq .Name "native" }}{{ .Tags }}{{ end }}{{ end }}
service: {{ range service "listed" }}{{ .Name }} {{ .Node }} {{ .NodeAddress }} {{ .Address }}:{{ .Port }} {{ .Tags | join "," }} {{ .Status }}{{ end }}|{{ len (service "b.listed") }}|{{ len (service "z.listed") }}|{{ len (service "none") }}|{{ len (service (env "UNSET")) }}
service's filter: {{ len (service "sick") }}|{{ range service "sick|any" }}{{ .Status }}{{ end }}|{{ len (service "sick" "passing,warning") }}|{{ len (service "sick" "critical") }}
service's meta: {{ range service "listed" }}{{ .ServiceMeta.version }}|{{ .ServiceMeta.copy }}|{{ .ServiceMeta.empty }}|{{ .ServiceMeta.none }}|{{ index .ServiceMeta "none" }}|{{ if .ServiceMeta.none }}y{{ end }}|{{ eq .ServiceMeta.none "" }}{{ end }}
service's numeric port: {{ range service "numbered" }}{{ .Address }}:{{ .Port }}{{ end }}
services: {{ range services }}{{ if eq .Name "listed" }}{{ .Tags }}{{ end }}{{ end }}
byTag: {{ range $tag, $all := service "listed" | byTag }}{{ $tag }}={{ len $all }} {{ end }}|{{ service "none" | byTag }}|{{ len (service "listed" | byTag).none }}|{{ len (index (service "listed" | byTag) "none") }}
toUpper: {{ toUpper "aé ß ǆ" }}|{{ toUpper "" }}|{{ sprig_upper "aß" }}
toLower: {{ toLower "AÉ ΟΔΟΣ İ" }}|{{ toLower "" }}|{{ sprig_lower "ΑΣ" }}
toTitle: {{ toTitle "it's a-b c_d e.f g:h i,j 1st mIX éa x/y a..b _u v1w" }}|{{ toTitle "" }}
sprig_title: {{ sprig_title "it's a-b c_d e.f 1st mIX éa a—b" }}|{{ sprig_title "" }}
trim: {{ "xya xy" | trim "yx" }}|{{ " a " | trim "" }}|{{ "" | trim "x" }}
trimSpace: {{ " \t\na b\u00a0\n" | trimSpace }}|{{ trimSpace "" }}|{{ sprig_trim " a " }}
trimPrefix: {{ "aab" | trimPrefix "a" }}|{{ "b" | trimPrefix "a" }}|{{ "" | trimPrefix "" }}|{{ "aab" | sprig_trimPrefix "a" }}
trimSuffix: {{ "abb" | trimSuffix "b" }}|{{ "a" | trimSuffix "b" }}|{{ "" | trimSuffix "" }}|{{ "abb" | sprig_trimSuffix "b" }}
split: {{ " a,,b " | split "," | toJSON }}|{{ "" | split "," | toJSON }}|{{ " " | split "," | len }}|{{ "aé" | split "" | toJSON }}
sprig_splitList: {{ " a,,b" | sprig_splitList "," | toJSON }}|{{ "" | sprig_splitList "," | toJSON }}|{{ "aé" | sprig_splitList "" | toJSON }}|{{ "" | sprig_splitList "" | toJSON }}
join: {{ "a,b" | split "," | join "-" }}|{{ "" | split "," | join "-" }}
sprig_join: {{ sprig_list 1 "a" nil 2.5 | sprig_join "-" }}|{{ sprig_join "-" "a" }}|{{ sprig_join "-" nil }}|{{ sprig_list | sprig_join "-" }}
replaceAll: {{ "aba" | replaceAll "a" "" }}|{{ "ab" | replaceAll "" "-" }}|{{ "" | replaceAll "a" "b" }}|{{ "aba" | sprig_replace "a" "c" }}
regexMatch: {{ "" | regexMatch "" }}|{{ "a\n" | regexMatch "a$" }}|{{ "abcd_123" | regexMatch `^\w{8}$` }}|{{ "é" | regexMatch `\w` }}
regexReplaceAll: {{ "ab" | regexReplaceAll "(a)(?P<n>b)" "$2${1}x$1x$n$$" }}|{{ "abc" | regexReplaceAll "b*" "-" }}|{{ "" | regexReplaceAll "^" "-" }}
indent: {{ "a\n\nb\n" | indent 2 | printf "%q" }}|{{ "" | indent 2 }}|{{ "a" | indent 0 }}
base64Encode: {{ base64Encode "a?>~é" }}|{{ base64Encode "" }}|{{ base64URLEncode "a?>~é" }}|{{ base64URLEncode "" }}|{{ sprig_b64enc "a" }}
base64Decode: {{ base64Decode "YWJj\r\nZA==\n" }}|{{ base64Decode "" }}|{{ base64Decode "YR==" }}|{{ base64URLDecode "YT8-fsOp\n" }}|{{ base64URLDecode "" }}|{{ sprig_b64dec "YQ==" }}|{{ sprig_b64dec "" }}
bytes: {{ base64Decode "/wCAw6nD" }}|{{ base64Decode "/wCAw6nD" | base64Encode }}|{{ base64Decode "/wCAw6nD" | len }}|{{ base64Decode "/wCA" | sha256Hex }}
sha256Hex: {{ sha256Hex "a" }}|{{ sha256Hex "" }}|{{ sprig_sha256sum "a" }}
parseBool: {{ parseBool "T" }}|{{ parseBool "0" }}|{{ parseBool "" }}
parseInt: {{ parseInt "-012" }}|{{ parseInt "+7" }}|{{ parseInt "" }}|{{ parseUint "18446744073709551615" }}|{{ parseUint "" }}
parseFloat: {{ parseFloat "1.50" }}|{{ parseFloat "" }}|{{ parseFloat "" | add 1 | divide 2 }}|{{ parseFloat "1e6" }}|{{ parseFloat "123456" }}|{{ parseFloat "1e21" }}|{{ parseFloat ".00001" }}|{{ parseFloat "inf" }}|{{ parseFloat "NaN" }}
parseJSON: {{ with parseJSON `{"n":5,"big":12345678,"e":"","z":null,"l":[1,2e7,"a",null],"m":{"b":1,"a":true}}` }}{{ .n | divide 2 }}|{{ .big }}|{{ .e }}|{{ .z }}|{{ .none }}|{{ index . "none" }}|{{ .l }}|{{ .m }}|{{ printf "%v %.0f" .big .big }}|{{ print .big .l }}|{{ toJSON . }}{{ end }}|{{ parseJSON "" }}|{{ parseJSON "null" }}
sprig_fromJson: {{ (sprig_fromJson `{"a":1000000}`).a }}|{{ sprig_fromJson "" }}|{{ sprig_fromJson "{" }}
toJSON: {{ toJSON "<a>&\u2028\x01\b\f\x7fé" }}|{{ toJSON "" }}|{{ toJSON nil }}|{{ sprig_list 1.0 0.5 1e21 1e20 1e-7 true | toJSON }}|{{ sprig_toJson "<" }}|{{ toUnescapedJSON "<a>&\u2028" }}
toJSONPretty: {{ parseJSON `{"b":[1,{"c":"<"}],"a":{},"e":[]}` | toJSONPretty }}|{{ toJSONPretty "" }}
toYAML: {{ parseJSON `{"a10":1,"a9":[1.5,{"c":"x","d":[[1,2],[]]},12345678],"B":{},"_":null,"n":{"t":true},"1":"a\nb\n","2":" a\nb","3":"a\n\n"}` | toYAML }}|{{ toYAML "" }}|{{ toYAML nil }}|{{ toYAML "a\nb" }}
toYAML's text: {{ sprig_list "yes" "1" "1.5" "0x1f" "1_000" "12:30" "2020-01-02" "1.2.3" "~" "null" "a: b" "a:b" "a #b" "#a" "- a" "-a" " a" "it's" "'a" "*" "é" "a\tb" "a \nb" "---" "128Mi" "<<" "1e3" ".inf" "😀" | toYAML }}
toYAML's long text: {{ $long := printf "%030d %030d %030d %030d  %030d" 1 2 3 4 5 }}{{ sprig_list $long (print "*" $long) (print "\t" $long) | toYAML }}
add: {{ 1 | add 2 }}|{{ 1 | add 0.5 }}|{{ 0.1 | add 0.2 }}|{{ parseUint "1" | add -2 }}
subtract: {{ 1 | subtract 3 }}|{{ 1.5 | subtract 1 }}
multiply: {{ 2000 | multiply 1000 }}|{{ 2000 | multiply 1000.0 }}|{{ 0 | multiply 1.5 }}
divide: {{ -7 | divide 2 }}|{{ 7 | divide 2.0 }}|{{ 1.0 | divide 0 }}
modulo: {{ -7 | modulo 3 }}|{{ 0 | modulo 3 }}
minimum: {{ 1 | minimum 2 }}|{{ 3 | minimum 7.5 | divide 2 }}|{{ 1.5 | minimum 2 }}
maximum: {{ 1 | maximum 2 }}|{{ 3 | maximum 0.5 | divide 2 }}|{{ 2.5 | maximum 2 }}
loop: {{ range loop 3 }}{{ . }}{{ end }}|{{ range $i := loop 5 7 }}{{ $i }}{{ end }}|{{ range $i, $v := loop 5 7 }}{{ $i }}{{ $v }}{{ end }}|{{ range loop (key "app/count") }}{{ . }}{{ end }}|{{ range loop "1" "3" }}{{ . }}{{ end }}|{{ range loop "" }}x{{ else }}none{{ end }}|{{ range loop 3 1 }}x{{ end }}
contains: {{ "a,b" | split "," | contains "a" }}|{{ "" | split "," | contains "" }}|{{ "abc" | contains "b" }}|{{ "" | contains "" }}|{{ contains "a" (parseJSON "{}").none }}|{{ contains "a" (parseJSON `{"a":1}`) }}|{{ contains 1 (parseJSON "[1]") }}|{{ contains true (sprig_list true) }}|{{ contains 1 "1" }}|{{ sprig_contains "b" "abc" }}
in: {{ in (sprig_list 1 2) 2 }}|{{ in (sprig_list) 2 }}|{{ in "abc" "d" }}|{{ in nil "a" }}
containsAny: {{ containsAny (sprig_list "a" "x") (split "," "a,b") }}|{{ containsAny (sprig_list) (split "," "a") }}|{{ containsAny (sprig_list "b") "abc" }}|{{ containsAny (sprig_list "b") nil }}
containsAll: {{ containsAll (sprig_list "a" "x") (split "," "a,b") }}|{{ containsAll (sprig_list) (split "," "") }}|{{ containsAll (sprig_list "b" "c") "abc" }}
sprig_default: {{ "a" | sprig_default "d" }}|{{ "" | sprig_default "d" }}|{{ 0 | sprig_default "d" }}|{{ false | sprig_default "d" }}|{{ (parseJSON "").none | sprig_default "d" }}|{{ sprig_default "d" }}
sprig_quote: {{ sprig_quote "a\"\n\x01é<" }}|{{ sprig_quote "" }}|{{ sprig_quote nil }}|{{ sprig_quote 1 "b" }}
sprig_list: {{ sprig_list }}|{{ sprig_list 1 "" nil }}
sprig_ternary: {{ true | sprig_ternary "y" "n" }}|{{ false | sprig_ternary "y" "" }}
print: {{ print 1 2 "a" "b" 3 nil }}|{{ print }}|{{ println "a" 1 | printf "%q" }}|{{ print 1e6 2.5 }}
printf: {{ printf "%5s|%-3d|%x|%5.2f|%t|%v|%q|%%" "a" 1 "hi" 1.0 true nil "" }}|{{ printf "%d" "a" }}|{{ printf "%s" }}|{{ printf "%s" (split "," "a,b") }}|{{ printf "%s" (parseJSON "").none }}
html: {{ html "<a href='x'>&\"" }}|{{ html "" }}|{{ html "a" 1 }}
js: {{ js "a'\"<\n=é" }}|{{ js "" }}
urlquery: {{ urlquery "a b/é~*" }}|{{ urlquery "" }}|{{ urlquery "a" "&" }}
eq: {{ eq 1 2 1 }}|{{ eq "" "" }}|{{ eq (parseJSON "").none "a" }}|{{ eq (parseJSON "1") 1.0 }}|{{ ne "a" "" }}|{{ lt "" "a" }}|{{ le 1 1 }}|{{ gt 2.5 1.0 }}|{{ ge (parseUint "1") -1 }}
and: {{ and 1 "" 2 }}|{{ or "" 0 "a" }}|{{ or "" (parseJSON "").none }}|{{ not "" }}
len: {{ len "é" }}|{{ len "" }}|{{ len (parseJSON "") }}
index: {{ index (split "," "a,b") 1 }}|{{ index "a" 0 }}|{{ index (parseJSON `{"a":[{"b":1}]}`) "a" 0 "b" }}|{{ index "a" }}
slice: {{ slice "abc" 1 }}|{{ slice "abc" 1 1 }}|{{ slice "" }}|{{ slice (split "," "a,b,c") 0 1 2 }}
range: {{ range 2 }}{{ . }}{{ end }}|{{ range (parseJSON "").none }}x{{ else }}none{{ end }}|{{ range $k, $v := parseJSON `{"b":1,"a":2}` }}{{ $k }}{{ $v }}{{ end }}
template: {{ define "t" }}<{{ . }}>{{ end }}{{ template "t" 1 }}|{{ with 2 }}{{ template "t" }}{{ end }}|{{ . }}|{{ .none }}

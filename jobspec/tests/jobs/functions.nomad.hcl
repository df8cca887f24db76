# Puts a result of each deterministic function into the job, to be compared with what Nomad makes of it.
# It is to be read from this folder, which the paths are relative to.

variable "sizes" {
  type    = map(string)
  default = { small = 1, large = 8 }
}

locals {
  results = {
    numbers = {
      abs      = abs(-1.5)
      ceil     = [ceil(1.1), ceil(-1.1)]
      floor    = [floor(0.29 * 100), floor(-1.1)]
      log      = log(8, 2)
      max      = max(1, "3", 2)
      min      = min(4, -1.5)
      parseint = [parseint("-ff", 16), parseint("Zz", 62), parseint(md5("a"), 16) % 60]
      pow      = [pow(2, 10), pow(2, 0.5)]
      range    = [range(3), range(3, 0), range(1, 2, 0.25), range(0)]
      signum   = [signum(-2), signum(0)]
    }

    text = {
      chomp      = chomp("a\n\r\n")
      indent     = indent(2, "a\nb\n")
      join       = join(",", [1, true], ["a"])
      lower      = lower("ÀB")
      replace    = [replace("a.b.", ".", "/"), replace("ab", "", "-"), replace("a", "/a/", "b")]
      reverse    = reverse("ab🇩🇪")
      split      = [split(",", "a,,b"), split("", "ab"), split(",", "")]
      strlen     = strlen("é🇩🇪")
      strrev     = strrev("abc")
      substr     = [substr("héllo", 1, 3), substr("hello", -3, -1), substr("abc", 5, 1), substr("abc", 1, 0)]
      title      = title("one twO a_b c-d 1e")
      trim       = trim("?!a!b?", "!?")
      trimprefix = trimprefix("aab", "a")
      trimspace  = trimspace(" \n a b\t")
      trimsuffix = trimsuffix("abb", "b")
      upper      = upper("straße")
      regex_replace = [
        regex_replace("ab12", "(?P<letter>[a-z])(\\d)", "$2$${letter}$$"),
        regex_replace("é1 {a}", "\\w|{a}", "_"),
        regex_replace("a[b]1.2", "[[\\]]|\\Q.\\E|[[:digit:]]{1,2}", "-"),
        regex_replace("abc", "x*", "-"),
      ]
    }

    formats = {
      text       = format("%s|%-5s|%5s|%.2s|%q|%t|%%", 1.5, "a", "é", "abc", "a\"<", true)
      whole      = format("%d|%05d|%+d|%x|%#X|%o|%b|%.3d|%-4d|", "12", -42, 3, 255, 255, 8, 5, 5, 1)
      fractions  = format("%f|%8.3f|%.0f|%.2f|%.2f|%e|%E|%g|%.2g", 1.5, -1.5, 2.5, 1.005, 2.675, 1234.5, 0.00012, 0.5, 1234)
      any        = format("%v|%v|%v|%v|%v|%#v|%v", "a", 100000, 1000000, [1], null, "a", { a = true })
      positions  = format("%[2]s %[1]s %s", "a", "b")
      formatlist = formatlist("%s:%d", ["a", "b"], 80)
      formatdate = [
        formatdate("YYYY YY MMMM MMM MM M DD D EEEE EEE 'at' hh h HH H AA aa mm m ss s ''", "2026-01-02T00:04:05Z"),
        formatdate("ZZZZZ ZZZZ ZZZ Z", "2026-01-02T15:04:05Z"),
        formatdate("ZZZZZ ZZZZ ZZZ Z", "2026-01-02T15:04:05-08:00"),
      ]
      timeadd = timeadd("2026-01-01T00:04:05.5+01:00", "-1.5h30s")
    }

    collections = {
      can             = [can(var.sizes.small), can(var.sizes.huge)]
      chunklist       = [chunklist([1, 2, 3], 2), chunklist([1, "a"], 0)]
      coalesce        = [coalesce(null, 1, "a"), coalesce("", "a")]
      coalescelist    = coalescelist([], [1], [2])
      compact         = compact(["a", "", null, 1])
      concat          = [concat([1], ["a"]), concat(range(1), split(",", "a"))]
      contains        = [contains([1, 2], 2), contains([1], "1")]
      convert         = [convert("1", number), convert([2, 1, 2], set(string)), convert([1, "a"], list(any))]
      distinct        = distinct([2, "2", 1])
      element         = [element(["a", "b"], 3), element(["a", "b"], -2)]
      flatten         = flatten([[1, [2]], [], 3])
      index           = [index(["a", "b"], 1), index(var.sizes, "large")]
      keys            = keys({ b = 1, a = 2 })
      length          = [length([1, 2]), length(var.sizes), length(merge(var.sizes, var.sizes)), can(length({ a = 1 }))]
      lookup          = [lookup({ a = 1 }, "a", 2), lookup(var.sizes, "huge", 16)]
      merge           = merge({ a = 1, b = 2 }, null, { b = "x" })
      setintersection = setintersection([1, 2], ["2", "3"])
      setproduct      = [setproduct([2, 1], ["a", "b"]), setproduct([1], [])]
      setunion        = setunion([10, 9], [1, 9])
      slice           = slice([1, 2, 3], 1, 3)
      sort            = sort([9, 10, "a"])
      try             = try(var.sizes.huge, [][0], "last")
      values          = values({ b = 1, a = "x" })
      zipmap          = zipmap(["a", "b"], [1, "x"])
    }

    encodings = {
      base64decode = base64decode("w6k=")
      base64encode = base64encode("é")
      csvdecode    = csvdecode(file("files/more/ports.csv"))
      jsondecode   = jsondecode("{\"a\": [1.50, null, \"\\u00e9\"], \"b\": 12345678901234567890123}")
      jsonencode   = jsonencode({ b = "<&>\n", a = [1.5, null] })
      md5          = md5("a")
      sha1         = sha1("a")
      sha256       = sha256("a")
      sha512       = sha512("a")
      urlencode    = urlencode("a b/~*é")
      uuidv5       = [uuidv5("dns", "a"), uuidv5("6ba7b811-9dad-11d1-80b4-00c04fd430c8", "a")]
      yamldecode = yamldecode(<<-EOT
        words: [yes, off, ~, "1", !!str 2, plain text]
        numbers: [0x1f, 010, 0o17, 1e3, .5, 1_000]
        date: 2026-01-02
        base: &base {a: 1}
        merged: {<<: *base, b: 2}
        block: |
          text
      EOT
      )
      yamlencode = [
        yamlencode({ a = [1, { b = "x", c = [] }, [1, 2]], d = {}, e = { f = null } }),
        yamlencode(["one\ntwo\n", "one\ntwo", " one\n\n", "space \nbefore", "é\t\"", join(" ", range(40))]),
        yamlencode("a"),
        yamlencode(1),
      ]
    }

    networks = {
      cidrhost    = [cidrhost("10.0.0.5/24", 7), cidrhost("10.0.0.0/24", -2), cidrhost("fd00::/64", 34)]
      cidrnetmask = cidrnetmask("10.0.0.0/12")
      cidrsubnet  = [cidrsubnet("10.1.2.0/24", 4, 15), cidrsubnet("fd00::/56", 16, 162)]
      cidrsubnets = cidrsubnets("10.1.0.0/16", 4, 4, 8, 4)
    }

    files = {
      abspath    = [abspath("/a/../b/"), basename(abspath("."))]
      basename   = [basename("a/b/"), basename(""), basename("/")]
      dirname    = [dirname("a/b"), dirname("a"), dirname("/a")]
      file       = file("files/greeting.txt")
      filebase64 = filebase64("./files/greeting.txt")
      fileexists = [fileexists("files/greeting.txt"), fileexists("files/absent")]
      fileset    = [fileset("files", "gr*.t?t"), fileset(".", "files/**/{ports,greeting}.*"), fileset("files/more", "**")]
      pathexpand = pathexpand("/no/tilde")
    }
  }
}

job "functions" {
  type = "batch"

  group "results" {
    dynamic "task" {
      for_each = local.results
      labels   = [task.key]

      content {
        driver = "raw_exec"
        config {
          command = "/bin/true"
        }
        env = { for name, result in task.value : name => jsonencode(result) }
      }
    }
  }
}

# Every task of a real cluster's load. It tells the journal what it does, and holds a pipe open for as long as it lives.
# It needs only a POSIX shell and /proc, so it runs alike under every driver.
read -r id </proc/sys/kernel/random/uuid
id=${id%%-*}
say() { read -r now _ </proc/uptime; echo "$id $now $*" >>"$JOURNAL/lines"; }
trap 'say signalled; exit 143' TERM
mkfifo "$JOURNAL/$id" || exit 143
exec 9<>"$JOURNAL/$id"
[ -z "$READS" ] || read -r seen <"$DROVER_SECRETS_DIR/read"
say began "$DROVER_ALLOC" "$DROVER_TASK" "$DROVER_NODE" "$seen"
if [ -n "$VOLUME" ]; then
    set -- "$VOLUME"/*
    [ -e "$1" ] || shift
    say found $#
    true >"$VOLUME/$id" && sync "$VOLUME/$id" "$VOLUME" 9>&- && say stored
fi
[ -z "$SERVES" ] || httpd -p "$DROVER_PORT_http" -h / 9>&-
line=0
while [ $line -lt "$PRINTS" ]; do line=$((line + 1)); echo "$id $line"; done
say printed $line
sleep "$LASTS" 9>&- &
wait $! || { say signalled; exit 143; }
if [ $((0x$id % 100)) -lt "$FAILS" ]; then say failed; exit 1; fi
say succeeded

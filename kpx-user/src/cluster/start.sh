# shellcheck shell=sh disable=SC2154,SC2086
# Starts an agent from the binary with the checksum $sum, which is $bytes long. The front end sets
# those, joins the lines and quotes the result for any login shell: so every command ends in a
# semicolon, and there is no single quote and no exclamation mark.
same() { [ "$(sha256sum <"$1")" = "$sum  -" ]; };
gone() { rm -rf "$folder"; };
binary=$(command -v kpx-trace); own=; root=;
[ "$(id -u)" = 0 ] || root="sudo -n";
if [ -n "$binary" ] && same "$binary"; then
    "$binary" agent --is-capable && root=;
else
    folder=$(mktemp -d "${TMPDIR:-/tmp}/kpx.XXXXXXXX") || exit;
    trap gone EXIT; trap "exit 1" HUP INT TERM PIPE;
    binary=$folder/kpx-trace; own=--temporary;
    echo "kpx:\"SendBinary\"";
    head -c "$bytes" >"$binary";
    same "$binary" || { echo "the copy of kpx-trace in $folder is damaged" >&2; exit 1; };
    chmod u+x "$binary";
fi;
[ -n "$root" ] && $root -l "$binary" agent $own >/dev/null 2>&1 || root=;
$root "$binary" agent $own;

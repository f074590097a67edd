# What .ci/slurm and .ci/sge share. Each defines `install`, `start` and `stop`, and then calls `main "$@"`.
#
# The daemons and the command run on a private host: namespaces whose only network is loopback. Grid Engine cannot be
# told which address to listen on, and this also keeps both clusters away from the machine's ports and host name.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/scdimred
host=testhost

# Install the Debian packages that are missing. .ci/run starts both clusters at once, so they take turns.
need_packages() {
    [ "$(dpkg-query --show --showformat='${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed)" = $# ] && return
    with_apt env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
}

with_apt() {
    mkdir -p "$cache"
    flock "$cache/apt.lock" sh -c 'apt-get update -qq && "$@"' sh "$@"
}

# Run a command until it succeeds, for at most a minute.
wait_for() {
    for _ in $(seq 300); do
        "$@" && return
        sleep 0.2
    done
    echo "$0: waited in vain for: $*" >&2
    return 1
}

has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }

# End the daemons whose process ids are in these files.
end_daemons() {
    local file pid
    for file in "$@"; do
        pid=$(cat "$file") && kill "$pid" && wait_for has_ended "$pid" || true
    done
}

main() {
    case ${1:-} in
    run)
        need_packages iproute2 >&2
        install >&2
        exec unshare --net --uts --mount "$0" on-private-host "${@:2}"
        ;;
    on-private-host)
        # Only `run` may get here: outside its namespaces, the next lines would rename the machine.
        [ "$(readlink /proc/$$/ns/uts)" != "$(readlink /proc/$PPID/ns/uts)" ]
        home=$(mktemp -d)
        chmod 755 "$home"
        trap 'stop >&2 || true; rm -rf "$home"' EXIT
        echo "127.0.0.1 $host localhost" >"$home/hosts"
        mount --bind "$home/hosts" /etc/hosts
        hostname "$host"
        ip link set lo up
        ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, the C library tells Slurm that there is no IPv4
        start >&2
        "${@:2}"
        ;;
    *)
        echo "usage: $0 run COMMAND..." >&2
        exit 2
        ;;
    esac
}

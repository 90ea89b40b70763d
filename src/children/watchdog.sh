# Ends one child of qbuild, and all that the child has started.
#
# Stdin is a pipe from qbuild, which closes however qbuild ends. Its first line is the child's id, and a second line
# says that the child has ended. Stdout and stderr are the reading ends of the child's own. $1 is how many tenths of a
# second the processes get to end by themselves.

trap '' HUP INT TERM
PATH=/usr/bin:/bin:$PATH
# While these are open, a child that prints as it cleans up gets no SIGPIPE.
exec 3>&1 4>&2 >/dev/null 2>&1

read -r child
group=${child:-none}
read -r _ && child=

# A process whose parent has ended is known by its group, or by where it prints.
if [ /proc/self -ef "/proc/$$" ]; then
    with_parent_and_group() { grep -lE "\) . ($1) ($2) [^)]*\$" /proc/[0-9]*/stat | cut -d / -f 3; }
    children_of() { with_parent_and_group "$(echo "$*" | tr ' ' '|')" '[0-9]+'; }
    strays() {
        with_parent_and_group '[0-9]+' "$group"
        for stream in /proc/[0-9]*/fd/[12]; do
            if [ "$stream" -ef /proc/self/fd/3 ] || [ "$stream" -ef /proc/self/fd/4 ]; then
                echo "$stream"
            fi
        done | cut -d / -f 3
    }
else
    children_of() { pgrep -P "$(echo "$*" | tr ' ' ,)"; }
    strays() { pgrep -g "$group"; }
fi

with_descendants() {
    while [ $# -gt 0 ]; do
        printf '%s\n' "$@"
        set -- $(children_of "$@")
    done | sort -u
}

# Waits for up to $1 tenths of a second. Those that end leave the list, since their ids may be used again.
wait_for_processes() {
    tenths=$1
    while [ -n "$processes" ] && [ "$tenths" -gt 0 ]; do
        sleep 0.1
        tenths=$((tenths - 1))
        processes=$(for id in $processes; do kill -0 "$id" && echo "$id"; done)
    done
}

processes=$(with_descendants $child $(strays))
[ -n "$processes" ] || exit 0
wait_for_processes "$1"
kill -TERM $processes
wait_for_processes 20
kill -KILL $(with_descendants $processes $(strays))
kill -s KILL -- "-$group"

# Ends one child of qbuild, and all that the child has started.
#
# Stdin is a pipe from qbuild, which closes however qbuild ends. Its first line is the child's id, and a second line
# says that the child has ended. Stdout and stderr are the reading ends of the child's own. $1 is how many tenths of a
# second the processes get to end by themselves. Away from a terminal, the child is in this shell's group.

trap '' HUP INT TERM
PATH=/usr/bin:/bin:$PATH
# While these are open, a child that prints as it cleans up gets no SIGPIPE.
exec 3>&1 4>&2 >/dev/null 2>&1

read -r child
read -r _ && child=

# A process whose parent has ended is known by its group, or by where it prints.
if [ /proc/self -ef "/proc/$$" ]; then
    with_parent_and_group() { grep -lE "\) . ($1) ($2) [^)]*\$" /proc/[0-9]*/stat | cut -d / -f 3; }
    children_of() { with_parent_and_group "$(echo "$*" | tr ' ' '|')" '[0-9]+'; }
    group_members() { with_parent_and_group '[0-9]+' $$; }
    printers() {
        for stream in /proc/[0-9]*/fd/[12]; do
            if [ "$stream" -ef /proc/self/fd/3 ] || [ "$stream" -ef /proc/self/fd/4 ]; then
                echo "$stream"
            fi
        done | cut -d / -f 3
    }
    start_of() { read -r stat <"/proc/$1/stat" && set -- ${stat##*) } && echo "${20}"; }
elif [ -e /proc/self/stat ]; then
    # This /proc is another namespace's. Its ids, which pgrep would give too, mean other processes here.
    children_of() { :; }
    group_members() { :; }
    printers() { :; }
    start_of() { kill -0 "$1" && echo unknown; }
else
    children_of() { pgrep -P "$(echo "$*" | tr ' ' ,)"; }
    group_members() { pgrep -g $$; }
    printers() { :; }
    start_of() { ps -o lstart= -p "$1" | tr -d ' '; }
fi

with_descendants() {
    while [ $# -gt 0 ]; do
        printf '%s\n' "$@"
        set -- $(children_of "$@")
    done | sort -u
}

# The id of a process that has ended may be used again, so each is remembered with the time of its start.
remember() {
    for id in "$@"; do
        start=$(start_of "$id")
        [ -z "$start" ] || processes="$processes $id@$start"
    done
}

still_running() {
    for process in $processes; do
        id=${process%@*}
        [ "$id@$(start_of "$id")" != "$process" ] || echo "$id"
    done
}

# Waits for up to $1 tenths of a second.
wait_for_processes() {
    tenths=$1
    while [ "$tenths" -gt 0 ] && [ -n "$(still_running)" ]; do
        sleep 0.1
        tenths=$((tenths - 1))
    done
}

processes=
remember $(with_descendants $child $(group_members | grep -vx $$) $(printers))
if [ -n "$processes" ]; then
    wait_for_processes "$1"
    kill -TERM $(still_running)
    wait_for_processes 20
    kill -KILL $(with_descendants $(still_running) $(printers))
fi
# No other group can have this id while this shell lives.
kill -s KILL -- -$$

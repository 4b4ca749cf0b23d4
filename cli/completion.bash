#!/usr/bin/env bash
# Completion of millrace for bash. The words come from the command's own help.

# The kinds that a flag takes.
_millrace_kinds() {
    "$1" --help | awk -v title="$2" '/^  [A-Z]|^$/ { on = $1 ~ title; $1 = "" } on'
}

_millrace_options() {
    "$1" help "$2" 2>/dev/null | grep -oP '(?<=^- |^  - |, )[a-z_]+(=|(?=[:,\[]))' | sort -u
}

# Bash breaks words at colons and equals signs, so this takes them from the line itself.
_millrace() {
    local line=${COMP_LINE:0:COMP_POINT} before word words=() head='' title=''
    word=${line##* }
    read -ra before <<<"${line% *}"
    case ${before[-1]} in
    --in) title=Sources ;;
    --stage | --branch) title=Stages ;;
    --out | --dead-letter) title=Sinks ;;
    --serve) title=Servers ;;
    help) title='Sources|Stages|Sinks|Servers' ;;
    esac
    if ((${#before[@]} == 1)); then
        words=(run check top help list devices --help --version)
    elif [[ $title && $word == *,* ]]; then
        head=${word%,*},
        mapfile -t words < <(_millrace_options "$1" "$word")
    elif [[ $title && $word != *:* ]]; then
        read -d '' -ra words < <(_millrace_kinds "$1" "$title")
    elif [[ ${before[-1]} == --backend ]]; then
        words=(auto cuda cpu)
    elif [[ $word == -* ]]; then
        mapfile -t words < <("$1" --help | grep -oP -- '--[a-z-]+' | sort -u)
    fi
    # With no words, bash completes a file's name.
    mapfile -t COMPREPLY < <(compgen -P "${head##*[:=]}" -W "${words[*]}" -- "${word#"$head"}")
    [[ -z $title ]] || compopt -o nospace 2>/dev/null
}

complete -o default -F _millrace millrace

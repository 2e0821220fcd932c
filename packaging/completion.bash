# shellcheck shell=bash
# Completion for uroce and dpdk-uroce. It takes the commands and options from --help.

_uroce() {
    local cur prev words cword
    _init_completion || return

    local command=("${words[0]/#\~/$HOME}") help index
    help=$("${command[@]}" --help 2>/dev/null)
    for ((index = 1; index < cword; index++)); do
        if [[ ${words[index]} == -- && ${command[1]-} == run ]]; then
            _command_offset $((index + 1))
            return
        elif _uroce_commands <<<"$help" | grep -qxF -- "${words[index]}"; then
            command+=("${words[index]}")
            help=$("${command[@]}" --help 2>/dev/null)
        fi
    done

    local choices kind
    kind=$(awk -v option="$prev" '/^  -/ && $1 == option && /^  [^ ]+ [^ ]/ { print $2 }' <<<"$help")
    case $kind in
        FILE | PATH) _filedir; return ;;
        IFACE) _available_interfaces; return ;;
        ?*) return ;;
    esac
    choices=$(_uroce_commands <<<"$help")
    if [[ $cur != -* && $help == *"[FILE]"* ]]; then
        _filedir
        return
    elif [[ $cur == -* || -z $choices ]]; then
        choices=$(awk '/^  -/ { print $1 }' <<<"$help" | grep -o -- '--.*')
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$cur")
}

_uroce_commands() { awk '/^[^ ]/ { inside = $0 == "Commands:" } inside && /^  [^ ]/ { print $1 }'; }

complete -F _uroce uroce dpdk-uroce

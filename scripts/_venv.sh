# Sourced by the other scripts. `ensure_venv EXTRAS [FOLDER CONSTRAINTS]` leaves a virtual
# environment, by default .venv, with the core and those extras.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
    for python in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "Python 3.11 or newer is needed. Install it, or set PYTHON to its path." >&2
    return 1
}

ensure_venv() {
    local extras=$1 venv=$root/${2:-.venv} constraints=$root/scripts/${3:-constraints.txt}
    local extra python wanted missing=
    wanted=$(cat "$root/pyproject.toml" "$constraints" | cksum)
    for extra in core ${extras//,/ }; do
        [ "$(cat "$venv/.installed-$extra" 2>/dev/null)" = "$wanted" ] || missing=yes
    done
    [ -n "$missing" ] || return 0

    if [ ! -x "$venv/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    echo "Installing into $venv." >&2
    if [[ $extras == *llama-cpp* ]] && ! "$venv/bin/python" -c 'import llama_cpp.mtmd_cpp' 2>/dev/null; then
        echo "The first install compiles llama.cpp for this machine, which takes minutes." >&2
        if "$venv/bin/python" -c 'import llama_cpp' 2>/dev/null; then # A build that cannot read images.
            "$venv/bin/pip" uninstall --quiet --yes llama-cpp-python
            "$venv/bin/pip" cache remove llama_cpp_python >/dev/null 2>&1 || true
        fi
    fi
    # CMAKE_ARGS stays free for the user, as in CMAKE_ARGS=-DGGML_CUDA=off.
    local defines=CMAKE_PROJECT_llama.cpp_INCLUDE=$root/scripts/llama-only.cmake nvcc
    nvcc=$(command -v nvcc /usr/local/cuda/bin/nvcc | head -1 || true)
    if [ -n "$nvcc" ] && command -v nvidia-smi >/dev/null && [[ ${CMAKE_ARGS:-} != *GGML_CUDA* ]]; then
        defines+=";GGML_CUDA=ON;CMAKE_CUDA_COMPILER=$nvcc"
    fi
    SKBUILD_CMAKE_DEFINE=$defines \
        "$venv/bin/pip" install --quiet ${no_compile:+--no-compile} --constraint "$constraints" \
        --editable "$root${extras:+[$extras]}" >&2
    for extra in core ${extras//,/ }; do
        echo "$wanted" >"$venv/.installed-$extra"
    done
}

has_compiler() {
    local compiler
    # On a Mac without the developer tools, `c++` only opens a window that offers them.
    [ "$(uname)" != Darwin ] || xcode-select --print-path >/dev/null 2>&1 || return 1
    for compiler in ${CXX:-c++ g++ clang++}; do
        "$compiler" --version >/dev/null 2>&1 && return
    done
    return 1
}

# Succeeds if .venv has llama.cpp or can compile it. Without a compiler, it tries the makers' wheel.
can_have_llama_cpp() {
    local venv=$root/.venv kind=cpu
    if compgen -G "$venv/lib/*/site-packages/llama_cpp_python-*" >/dev/null || has_compiler; then
        return
    fi
    # Their build for x86-64 would crash on an older processor.
    [ "$(uname -sm)" != "Linux x86_64" ] || grep -qw avx2 /proc/cpuinfo || return 1
    [ "$(uname -sm)" != "Darwin arm64" ] || kind=metal
    # With --only-binary, pip cannot turn to the source package and compile it in silence.
    "$venv/bin/pip" install --quiet --no-deps --only-binary :all: --retries 0 \
        --index-url "${LLAMA_CPP_WHEELS:-https://abetlen.github.io/llama-cpp-python/whl/$kind}" \
        "$(grep -o 'llama-cpp-python==[0-9.]*' "$root/pyproject.toml")" >/dev/null 2>&1 || return 1
    "$venv/bin/pip" install --quiet diskcache >&2
    if ! "$venv/bin/python" -c 'import llama_cpp.mtmd_cpp' 2>/dev/null; then
        "$venv/bin/pip" uninstall --quiet --yes llama-cpp-python
        return 1
    fi
    echo "There is no C++ compiler, so llama.cpp is its makers' $kind build. With a compiler, it is" \
        "built for this machine's processor and NVIDIA GPU: install one, and delete .venv." >&2
}

# For the playground's tests: the system's Chromium, or else Playwright's own.
ensure_browser() {
    if [ -n "${CHROMIUM:-}$(command -v chromium chromium-browser google-chrome || true)" ]; then
        return
    elif [ "$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then
        apt-get update -qq && apt-get install -qq --yes chromium >/dev/null
    else
        "$root/.venv/bin/playwright" install chromium
    fi
}

# For the tests of speech: real people with transcripts, and music. They are unpacked, not installed.
ensure_recordings() {
    local folder=$root/.venv/recordings package
    if [ -d "$folder" ] || ! command -v apt-get >/dev/null; then
        return
    fi
    [ "$(id -u)" != 0 ] || apt-get update -qq
    rm -rf "$folder.partial" && mkdir "$folder.partial"
    (
        cd "$folder.partial"
        apt-get download -qq -o APT::Sandbox::User="$(id -un)" pocketsphinx-testdata \
            asterisk-moh-opsound-wav asterisk-core-sounds-{en,es}{,-wav}
        for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done
    )
    mv "$folder.partial" "$folder"
}

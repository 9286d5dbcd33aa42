#!/usr/bin/env bash
# Builds what Wine lacks into the folder $2: nvcuda.dll and nvml.dll, which lead to the simulated driver in the
# folder $1, and the random numbers that Rust's runtime takes from bcryptprimitives.dll.
set -euo pipefail
simulator=$1 target=$2
cd "$(mktemp -d)"
trap 'rm -rf "$PWD"' EXIT

build() {
    winegcc -shared -o "$1.dll" "$1.spec" "$1.c" "${@:2}"
    cp "$1.dll.so" "$target/$1.dll"
}

# Each export passes twelve words on, from the calling convention of Windows to that of Linux.
forward() {
    local words=a,b,c,d,e,f,g,h,i,j,k,l
    for name in $(nm --dynamic --defined-only --just-symbols "$2" | grep -E '^(cu|nvml)'); do
        echo "@ cdecl $name() to_$name" >>"$1.spec"
        echo "long $name(); long __attribute__((ms_abi)) to_$name(long ${words//,/, long }) { return $name($words); }" >>"$1.c"
    done
    build "$1" -L"$simulator" -l:"${2##*/}" -Wl,-rpath,"$simulator"
}

forward nvcuda "$simulator/libcuda.so.1"
forward nvml "$simulator/libnvidia-ml.so.1"

echo "@ stdcall ProcessPrng(ptr long)" >bcryptprimitives.spec
echo "long getrandom(void *, long, int);
int __attribute__((ms_abi)) ProcessPrng(void *bytes, long count) { return getrandom(bytes, count, 0) == count; }" >bcryptprimitives.c
build bcryptprimitives

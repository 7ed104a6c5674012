#!/usr/bin/env bash
# Cross-compiles the CPU backend into build-aarch64/, and holds it against the reference under qemu.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/build-aarch64
sysroot=$build/sysroot
libraries=$sysroot/usr/lib/aarch64-linux-gnu

# The cross compiler brings libc and libgomp, but not hwloc. apt gets lists of its own to fetch that, so the
# system gains no foreign architecture.
unpack_hwloc() (
  mkdir -p "$build/apt/lists/partial" "$sysroot"
  cd "$build/apt"
  touch status
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$PWD" -o Dir::State::status="$PWD/status" -o Dir::Cache="$PWD")
  # shellcheck source=/dev/null
  source /etc/os-release
  if [[ -n ${UBUNTU_CODENAME:-} ]]; then # which keeps arm64 on another server
    echo "deb http://ports.ubuntu.com/ubuntu-ports $UBUNTU_CODENAME main universe" >sources.list
    apt+=(-o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=-)
  fi
  "${apt[@]}" update
  "${apt[@]}" download libhwloc-dev libhwloc15 libudev1 libcap2
  for package in *.deb; do dpkg-deb --extract "$package" "$sysroot"; done
  rm -r "$build/apt"
)

[[ -e $libraries/libhwloc.so ]] || unpack_hwloc
search=$libraries:$sysroot/lib/aarch64-linux-gnu
CONVSTEP_CUDA=OFF cmake -S . -B "$build" -G Ninja --log-level=WARNING \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
  -DCMAKE_C_FLAGS="${CFLAGS:-} -isystem $sysroot/usr/include/aarch64-linux-gnu" \
  -DCMAKE_EXE_LINKER_FLAGS="-Wl,-rpath-link,$search" \
  -DHWLOC_INCLUDE_DIR="$sysroot/usr/include" -DHWLOC_LIBRARY="$libraries/libhwloc.so"
cmake --build "$build" --target convstep_command

check() {
  echo "aarch64: convstep check $*"
  qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$search" "$build/convstep" check "$@"
}
check correctness
check conv3d correctness --math fast
# Emulation is slow, so the other options get a few shapes that leave remainders.
ragged=('2,16,24,2,17,23' '1,19,35,1,5,9' '43,203')
check "${ragged[@]}" --dtype fp16 --residual --packed
check "${ragged[@]}" --layout channels-last --padding replicate --residual --math fast

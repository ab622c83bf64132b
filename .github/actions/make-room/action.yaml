name: Make room
description: Removes the toolchains that leave a hosted runner too little disk for vLLM
runs:
  using: composite
  steps:
    - shell: bash
      run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /opt/hostedtoolcache/CodeQL

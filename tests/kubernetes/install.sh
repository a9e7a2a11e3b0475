#!/bin/sh
# Installs kube-apiserver, kube-scheduler, kube-controller-manager and etcd under a prefix, unless they are there.
set -eu

prefix=${1:?usage: install.sh PREFIX}
case $prefix in /*) ;; *) prefix=$PWD/$prefix ;; esac

installed() {
    for program in etcd kube-apiserver kube-scheduler kube-controller-manager; do
        [ -x "$prefix/bin/$program" ] || return 1
    done
}

installed && exit 0
if ! command -v micromamba >/dev/null 2>&1; then
    echo "micromamba is not on PATH. It is needed to install kubernetes-server and etcd from conda-forge" >&2
    echo "(about 130 MB). Install micromamba, or put the Kubernetes 1.34 servers and etcd in $prefix/bin." >&2
    exit 1
fi
micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge kubernetes-server=1.34 etcd
installed

# shellcheck shell=sh
# Makes a Kubernetes node of the network namespace that it is started in, until its input closes.
# That happens however the lab ends, and the node's processes, mounts and cgroups then go with it.
#
#     node.sh fence NAME ADDRESSES PROGRAMS     in the node's directory
set -eu
stage=$1 name=$2 addresses=$3 programs=$4
cgroup=penstock-lab-$$

# This process's cgroup in each hierarchy. Version 2 gives no controllers to the children of a
# cgroup with processes, so there it is the root.
parents() {
    for mount in $(findmnt --raw --noheadings --output TARGET --types cgroup); do
        dirname "$(grep --recursive --files-with-matches --line-regexp --no-messages \
            --include cgroup.procs $$ "$mount")"
    done
    findmnt --raw --noheadings --output TARGET --types cgroup2 || true
}

# Stays outside the node. When a PID namespace's first process ends, the kernel kills the rest.
fence() {
    parents=$(parents)
    trap 'for parent in $parents; do find "$parent/$cgroup" -depth -type d -delete; done' EXIT
    for parent in $parents; do
        mkdir "$parent/$cgroup"
        echo "$parent/$cgroup" >>cgroups
        for setting in cpuset.cpus cpuset.mems; do
            [ ! -f "$parent/$setting" ] || cat "$parent/$setting" >"$parent/$cgroup/$setting"
        done
    done
    unshare --pid --fork --mount-proc --uts --ipc sh "$0" enter "$name" "$addresses" "$programs"
}

enter() {
    while read -r dir; do echo 0 >"$dir/cgroup.procs"; done <cgroups
    exec unshare --cgroup sh "$0" boot "$name" "$addresses" "$programs"
}

# Gives the node its own of all that Kubernetes would write on the machine.
isolate() {
    echo "$name" >/proc/sys/kernel/hostname

    while read -r dir; do
        mount --bind "$dir" "$(findmnt --noheadings --output TARGET --target "$dir")"
    done <cgroups
    if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
        mkdir /sys/fs/cgroup/init
        echo 0 >/sys/fs/cgroup/init/cgroup.procs
    fi

    # The kubelet insists on setting these, which belong to no namespace.
    for setting in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \
        kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
        echo 0 >"${setting##*/}"
        mount --bind "${setting##*/}" "/proc/sys/$setting"
    done

    mkdir -p programs var/lib var/log run/lab
    mount --bind "$programs" programs
    mount --bind bpf /sys/fs/bpf
    mount --bind var/lib /var/lib
    mount --bind var/log /var/log
    mount --rbind /run/lab run/lab
    mount --no-mtab --rbind run /run
    mount --make-rshared /
    cd "/run/lab/$name"
    PATH=$PWD/programs/bin:$PATH:/usr/sbin:/sbin
}

boot() {
    isolate
    containerd --config containerd.toml >containerd.log 2>&1 &
    until [ -S /run/containerd/containerd.sock ]; do kill -0 $! && sleep 0.05; done
    for image in ../images/*.tar; do ctr --namespace k8s.io images import "$image"; done
    kubeconfig=--kubeconfig=/run/lab/control/admin.kubeconfig
    kubelet $kubeconfig --config kubelet.json --node-ip "$addresses" >kubelet.log 2>&1 &
    [ ! -f kube-proxy.json ] || kube-proxy --config kube-proxy.json >kube-proxy.log 2>&1 &
    # While it waits for this, the shell also reaps what containerd's shims leave to it.
    cat >/dev/null
}

"$stage"

#!/bin/busybox sh
# shellcheck shell=dash
# A guest's first process: mounts the host's files, then runs a shell that the test types into.
# The kernel's command line sets $lab and $stage.
set -e
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /host /outside
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
for module in /modules/*; do insmod "$module"; done
for device in /sys/bus/pci/devices/0000:00:1?.0; do
    index=${device%.0}
    for nic in "$device"/net/* "$device"/virtio*/net/*; do
        if [ -e "$nic" ]; then ip link set "${nic##*/}" name "net${index#*:00:1}"; fi
    done
done
ip link set lo up

mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose root /host
mount --bind /host /outside
for place in proc sys dev; do mount --bind /$place /host/$place; done
for place in tmp run; do mount -t tmpfs $place /host/$place; done
mkdir -p /host/dev/shm /host/dev/hugepages "/host${lab:?}" "/host${stage:?}"
mount -t hugetlbfs huge /host/dev/hugepages
mount -t 9p -o trans=virtio,msize=512000 lab "/host$lab"
mount --bind "/outside$stage" "/host$stage"
ln -s /proc/self/fd /dev/fd

until [ -e "$(echo /dev/vport*p1)" ]; do sleep 0.05; done
exec 3<>"$(echo /dev/vport*p1)"
echo "guest is ready" >&3
# shellcheck disable=SC3045
ulimit -l unlimited
chroot /host /bin/bash <&3
poweroff -f

#!/busybox sh
# shellcheck shell=sh
# The guest's first process. It makes rxe0, runs /job in the host's file tree, and powers off.
set -eu
/busybox mkdir -p /bin /proc /sys /dev /host
/busybox --install -s /bin
export PATH=/bin:/usr/sbin:/usr/bin:/sbin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in /*.ko; do insmod "$module"; done

mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
for folder in proc sys dev; do mount --bind "/$folder" "/host/$folder"; done
mkdir /dev/shm /dev/pts /dev/tmp
mount -t tmpfs shm /host/dev/shm
mount -t tmpfs tmp /host/dev/tmp
mount -t devpts pts /host/dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

# The address is from a range that is kept for documentation, and the guest has no way out.
ip link set lo up
[ -e /sys/class/net/dummy0 ] || ip link add dummy0 type dummy
ip link set dummy0 mtu 9000 up
ip address add 192.0.2.1/24 dev dummy0
chroot /host rdma link add rxe0 type rxe netdev dummy0
for cpu in /sys/devices/system/cpu/cpu[1-9]; do echo 1 >"$cpu/online"; done

port() {
  until name=$(grep -lx "$1" /sys/class/virtio-ports/*/name 2>/dev/null); do sleep 0.05; done
  basename "$(dirname "$name")"
}
cd /dev
exec 3>"$(port status)"
# Through pipes, because a port can be opened only once, and a program may open /dev/stdout.
mkfifo /in /out /err
cat "$(port in)" >/in 3>&- &
cat /out >"$(port out)" 3>&- &
out=$!
cat /err >"$(port err)" 3>&- &
err=$!

# shellcheck disable=SC3045  # busybox has both.
ulimit -l unlimited && ulimit -n 65536
echo started >&3
status=0
# In a subshell, where no child that ends can interrupt the opening of a pipe.
(exec /job </in >/out 2>/err 3>&-) || status=$?
# What the program left running would keep the pipes open.
kill -KILL "-$(cat /job.pid)" 2>/dev/null || true
(sleep 5 && kill "$out" "$err") 3>&- &
wait "$out" "$err" || true
sync
echo "exit $status" >&3
poweroff -f

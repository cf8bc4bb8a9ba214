import sys

import pytest

from inferenceos.machine import describe_machine
from inferenceos.machine.platform import GpuReading, Limits
from inferenceos.units import GIB

if sys.platform != "linux":
    pytest.skip("reads Linux's own files", allow_module_level=True)

from inferenceos.machine.linux import Linux


@pytest.fixture
def system(tmp_path):
    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return Linux(tmp_path)

    return make


def test_cgroup_v2_takes_the_tightest_enclosing_limits(system):
    linux = system(
        {
            "proc/self/cgroup": "0::/pod/app",
            "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
            "sys/fs/cgroup/pod/cpu.max": "765000 100000",
            "sys/fs/cgroup/pod/memory.max": 8 * GIB,
            "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/app/cpu.stat": "nr_periods 9\nthrottled_usec 2500000",
            "sys/fs/cgroup/pod/app/memory.max": GIB,
            "sys/fs/cgroup/pod/app/memory.stat": f"anon {GIB - 4096}\nfile 999",
        }
    )
    assert linux.limits() == Limits(cpu_quota=7.65, memory_bytes=GIB)
    assert (linux.throttled_seconds(), linux.available_memory_bytes()) == (2.5, 4096)


def test_cgroup_v1_in_a_container_that_mounts_only_its_own_group(system):
    linux = system(
        {
            "proc/self/cgroup": "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x\n0::/",
            "proc/self/mountinfo": "1 0 0:1 /docker/x /sys/fs/cgroup/cpu ro - cgroup cgroup "
            "rw,cpu,cpuacct\n"
            "2 0 0:2 /docker/x /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 150000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 9223372036854771712,
        }
    )
    assert linux.limits() == Limits(cpu_quota=1.5, memory_bytes=None)


def test_what_cannot_be_read_is_unknown(system):
    linux = system({})
    assert linux.limits() == Limits()
    assert (linux.clock_ratio(), linux.throttled_seconds(), linux.numa_nodes()) == (None,) * 3


def test_efficiency_cores_are_told_from_fast_ones(system):
    siblings = {0: "0-1", 1: "0-1", 2: "2", 3: "3"}
    files = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": s
        for n, s in siblings.items()
    }
    intel = system({**files, "sys/devices/cpu_atom/cpus": "3"})
    assert [(core.cpus, core.fast) for core in intel.cores()] == [
        ((0, 1), True),
        ((2,), True),
        ((3,), False),
    ]
    arm = system(
        {f"sys/devices/system/cpu/cpu{n}/cpu_capacity": c for n, c in ((0, 1024), (2, 414))}
    )
    assert [core.fast for core in arm.cores()] == [True, False, False]


def test_a_mouse_on_battery_is_not_a_laptop_on_battery(system):
    def battery(name, **more):
        facts = {"type": "Battery", "status": "Discharging", **more}
        return {f"sys/class/power_supply/{name}/{key}": value for key, value in facts.items()}

    assert system(battery("mouse", scope="Device")).power_source() == "mains"
    assert system(battery("BAT0")).power_source() == "battery"


def test_amd_telemetry_and_rapl_packages(system):
    card, zone = "sys/class/drm/card1/device", "sys/class/powercap/intel-rapl"
    linux = system(
        {
            f"{card}/mem_info_vram_total": 8 * GIB,
            f"{card}/mem_info_vram_used": 3 * GIB,
            f"{card}/hwmon/hwmon2/power1_average": 120_000_000,
            f"{zone}:0/name": "package-0",
            f"{zone}:0/energy_uj": 2_500_000,
            f"{zone}:0/max_energy_range_uj": 9_000_000,
            f"{zone}:0:0/name": "core",
            f"{zone}:0:0/energy_uj": 1_000_000,
        }
    )
    assert linux.gpu_readings() == [GpuReading(free_bytes=5 * GIB, busy=None, watts=120)]
    assert linux.energy_counters() == [(2.5, 9)]


def test_a_quota_is_rounded_down_to_threads():
    wide = describe_machine().model_copy(update={"allowed_cpus": tuple(range(64))})
    threads = [
        wide.model_copy(update={"limits": Limits(cpu_quota=q)}).usable_threads
        for q in (7.65, 0.5, None)
    ]
    assert threads == [7, 1, 64]

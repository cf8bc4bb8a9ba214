"""The parsers for macOS and Windows, on output written here in their documented formats."""

import struct

from inferenceos.machine.macos import MacOS
from inferenceos.machine.windows_formats import gpu_loads, parse_cores, spilled_bytes
from inferenceos.units import GIB

M2 = """hw.memsize: 25769803776
hw.optional.arm.FEAT_DotProd: 1
hw.optional.arm.FEAT_I8MM: 0
hw.optional.neon: 1
hw.optional.arm64: 1
hw.perflevel0.physicalcpu: 6
hw.perflevel1.physicalcpu: 4
hw.physicalcpu: 10
hw.logicalcpu: 10
machdep.cpu.brand_string: Apple M2 Pro
iogpu.wired_limit_mb: 0
"""
INTEL = "hw.physicalcpu: 4\nhw.logicalcpu: 8\nhw.optional.avx2_0: 1\n"
POWER = "System-wide power settings:\nCurrently in use:\n standby              1\n {}         {}\n"


def mac(said):
    return MacOS(lambda *_: said)


def test_apple_silicon():
    assert [core.fast for core in mac(M2).cores()] == [False] * 4 + [True] * 6
    assert (mac(M2).cpu_name(), mac(M2).cpu_features()) == ("Apple M2 Pro", {"asimd", "asimddp"})
    assert mac(M2).metal_budget_bytes() == 16 * GIB
    assert mac(M2.replace("limit_mb: 0", "limit_mb: 20480")).metal_budget_bytes() == 20 * GIB


def test_an_intel_mac():
    assert [(core.cpus, core.fast) for core in mac(INTEL).cores()][1] == ((2, 3), True)
    assert (mac(INTEL).cpu_features(), mac(INTEL).metal_budget_bytes()) == ({"avx2"}, None)


def test_low_power_mode_under_both_its_names():
    for name in ("lowpowermode", "powermode"):
        assert mac(POWER.format(name, 1)).power_plan() == "low power"
    assert mac(POWER.format("sleep", 1)).power_plan() is None


def test_windows_core_types_across_groups():
    cores = [(1, 0b11, 0), (0, 0b100, 0), (1, 0b1, 1)]
    data = b"".join(struct.pack("=IIBB20xHQH6x", 0, 48, 0, kind, 1, *at) for kind, *at in cores)
    assert [(c.cpus, c.fast) for c in parse_cores(data)] == [
        ((0, 1), True),
        ((2,), False),
        ((3,), True),
    ]


def test_windows_gpu_counters():
    card = "luid_0x00000000_0x0000C2F3"
    engines = {
        f"pid_7_{card}_phys_0_eng_0_engtype_3D": 30,
        f"pid_8_{card}_phys_0_eng_0_engtype_3D": 20,
        f"pid_8_{card}_phys_0_eng_1_engtype_Copy": 40,
    }
    assert gpu_loads(engines) == {card: 0.5}
    shared = {f"pid_7_{card}_phys_0": 5.0, f"pid_77_{card}_phys_0": 9.0}
    assert (spilled_bytes(shared, 7), spilled_bytes(shared, 8)) == (5, None)

#!/usr/bin/env python3
"""Fails if a kernel spills registers in a loop that feeds the tensor cores.

Usage: check_spills.py CUBIN   (needs cuobjdump)
A small edit of an epilogue can cause such a spill, and add half to a GEMM's time with no test failing.
"""
import re
import subprocess
import sys

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(.*?);")
BRANCH = re.compile(r"\bBRA\b.*0x([0-9a-f]+)")
PRODUCT = re.compile(r"\b[HQ]G?MMA\b")
SPILL = re.compile(r"\b(STL|LDL)\b")


def main_loop_spills(sass: str) -> int:
    """Counts the spills in the innermost loop around each tensor-core instruction of one kernel."""
    code = {int(address, 16): text for address, text in INSTRUCTION.findall(sass)}
    branches = ((BRANCH.search(text), address) for address, text in code.items())
    loops = sorted((range(int(branch[1], 16), address) for branch, address in branches if branch), key=len)
    products = (address for address, text in code.items() if PRODUCT.search(text))
    main_loops = {next((loop for loop in loops if address in loop), range(0)) for address in products}
    spills = (address for address, text in code.items() if SPILL.search(text))
    return sum(any(address in loop for loop in main_loops) for address in spills)


def main(cubin: str) -> bool:
    sass = subprocess.run(["cuobjdump", "-sass", cubin], capture_output=True, text=True, check=True).stdout
    spills = {kernel.split()[0]: main_loop_spills(kernel) for kernel in sass.split("Function : ")[1:]}
    for name, count in spills.items():
        if count:
            print(f"{name} has {count} spill instructions in its main loop", file=sys.stderr)
    return not any(spills.values())


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1]) else 1)

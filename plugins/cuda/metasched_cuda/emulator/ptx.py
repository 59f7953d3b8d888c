"""Turn inline PTX into calls of include/ptx.h, with the operands in the order that the PTX has."""

import re

_ASM = re.compile(r'\basm volatile\s*\(\s*((?:"[^"]*"\s*)+)(:[^;]*)?\);')
_CONSTRAINT = re.compile(r'"[=+]?[a-z]"\s*\(')
_OPERAND = re.compile(r"%(\d+)|\b([A-Za-z_]\w*)")
_ELEMENT = re.compile(r"\b(b?f16|tf32|e4m3|[su]8)\b")

_SHARED = r"shared(?:::cta)?"
_WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"
_TENSOR = r"cp\.async\.bulk\.tensor\.([1-5])d"

# Each opcode, and the function with the template arguments that its qualifiers give.
_FUNCTIONS = {
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])\.shared\.b16": r"ldmatrix<\1, false>",
    r"ldmatrix\.sync\.aligned\.m8n8\.x([124])\.trans\.shared\.b16": r"ldmatrix<\1, true>",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.(\1)\.f32": r"mma<float, \1, \2>",
    r"mma\.sync\.aligned\.m16n8k32\.row\.col\.s32\.([su]8)\.([su]8)\.s32": r"mma<int, \1, \2>",
    r"cp\.async\.c[ag]\.shared\.global": "copy",
    r"cp\.async\.commit_group": "commit_group",
    r"cp\.async\.wait_group": "wait_group",
    rf"st\.{_SHARED}(?:\.v[24])?\.[bfsu]32": "store",
    r"selp\.[bsu]32": "select",
    r"setp\.ne\.[bsu]32": "differ",
    r"(max|min)\.NaN\.f32": r"\1_or_nan",
    r"ex2\.approx\.ftz\.f32": "power_of_two",
    r"bar\.sync": "bar_sync",
    r"fence\.proxy\.async(?:\.shared::cta)?": "proxy_fence",
    rf"mbarrier\.init\.{_SHARED}\.b64": "init",
    rf"mbarrier\.arrive\.{_SHARED}\.b64": "arrive<false>",
    rf"mbarrier\.arrive\.expect_tx\.{_SHARED}\.b64": "arrive<true>",
    rf"mbarrier\.try_wait\.parity\.{_SHARED}\.b64": "try_wait",
    rf"{_TENSOR}\.shared::cluster\.global(?:\.tile)?\.mbarrier::complete_tx::bytes": (
        r"bulk_load<\1>"
    ),
    rf"{_TENSOR}\.global\.shared::cta(?:\.tile)?\.bulk_group": r"bulk_store<\1>",
    r"cp\.async\.bulk\.commit_group": "bulk_commit",
    r"cp\.async\.bulk\.wait_group": "bulk_wait<false>",
    r"cp\.async\.bulk\.wait_group\.read": "bulk_wait<true>",
    rf"{_WGMMA}k8\.f32\.(tf32)\.(\2)": r"wgmma<\1, \2, \3>",
    rf"{_WGMMA}k16\.f32\.(b?f16)\.(\2)": r"wgmma<\1, \2, \3>",
    rf"{_WGMMA}k32\.f32\.(e4m3)\.(\2)": r"wgmma<\1, \2, \3>",
    rf"{_WGMMA}k32\.s32\.([su]8)\.([su]8)": r"wgmma<\1, \2, \3>",
    r"wgmma\.fence\.sync\.aligned": "wgmma_fence",
    r"wgmma\.commit_group\.sync\.aligned": "wgmma_commit",
    r"wgmma\.wait_group\.sync\.aligned": "wgmma_wait",
}
# Launches never overlap here, and nothing is cached.
_WITHOUT_EFFECT = {
    "fence.mbarrier_init.release.cluster",
    "griddepcontrol.launch_dependents",
    "griddepcontrol.wait",
    "prefetch.tensormap",
}


def translated(source: str) -> str:
    """Line numbers are kept. Other PTX fails to compile if it is used."""
    return _ASM.sub(_as_block, source)


def _as_block(asm: re.Match[str]) -> str:
    text = re.sub(r"\\[nt]", " ", "".join(re.findall(r'"([^"]*)"', asm[1])))
    values = _expressions(asm[2] or "")
    # Braces around instructions only give their predicates a scope, as this block does.
    instructions = filter(None, (part.lstrip("{} ") for part in text.split(";")))
    statements = " ".join(_as_statement(instruction, values) for instruction in instructions)
    return f"do {{ {statements} }} while (0);".replace("\n", " ") + "\n" * asm[0].count("\n")


def _as_statement(instruction: str, values: list[str]) -> str:
    def as_value(operand: re.Match[str]) -> str:
        if operand[1]:
            return values[int(operand[1])]
        return "nullptr" if operand[2] == "_" else f"ptx_{operand[2]}"

    opcode, _, operands = instruction.partition(" ")
    if opcode in _WITHOUT_EFFECT:
        return ""
    if predicates := re.fullmatch(r"\.reg\s+\.pred (.+)", instruction):
        return f"bool {_OPERAND.sub(as_value, predicates[1])};"
    for pattern, function in _FUNCTIONS.items():
        if match := re.fullmatch(pattern, opcode):
            name = _ELEMENT.sub(r"emulator::Element::\1", match.expand(function))
            arguments = _OPERAND.sub(as_value, operands.replace("[", "").replace("]", ""))
            return f"emulator::ptx::{name}({arguments});"
    return f'emulator::ptx::unknown("{opcode}");'


def _expressions(constraints: str) -> list[str]:
    """The parenthesised C++ after each constraint, such as `"=r"`."""
    found = []
    for constraint in _CONSTRAINT.finditer(constraints):
        end, depth = constraint.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(constraints[end], 0)
            end += 1
        found.append(constraints[constraint.end() - 1 : end])
    return found

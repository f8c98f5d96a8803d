//! A device policy as an eBPF program.
//!
//! The program is given a `struct bpf_cgroup_dev_ctx`, which is three 32-bit words:
//! the access bits above the device type, the major
//! number and the minor number. It returns 1 to allow.

use berth_sys::bpf::Instruction;

use super::policy::{ALL_ACCESS, DevicePolicy, Rule};

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const MOVE: u8 = 0xb7;
const MOVE_REGISTER: u8 = 0xbf;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const TYPE: u8 = 2;
const ACCESS: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;

pub fn compile(policy: &DevicePolicy) -> Vec<Instruction> {
    let mut program = vec![
        with_source(LOAD_WORD, TYPE, CONTEXT, 0),
        op(AND, TYPE, 0xffff),
        with_source(LOAD_WORD, ACCESS, CONTEXT, 0),
        op(SHIFT_RIGHT, ACCESS, 16),
        with_source(LOAD_WORD, MAJOR, CONTEXT, 4),
        with_source(LOAD_WORD, MINOR, CONTEXT, 8),
    ];
    for rule in &policy.exceptions {
        program.extend(exception(rule, !policy.allow_by_default));
    }
    program.extend([op(MOVE, RESULT, policy.allow_by_default.into()), op(EXIT, 0, 0)]);
    program
}

/// Returns `allow` if the rule matches, and otherwise runs on past its own end.
fn exception(rule: &Rule, allow: bool) -> Vec<Instruction> {
    let mut block = vec![op(SKIP_UNLESS_EQUAL, TYPE, if rule.block { 1 } else { 2 })];
    block.extend(rule.major.map(|major| op(SKIP_UNLESS_EQUAL, MAJOR, major as i32)));
    block.extend(rule.minor.map(|minor| op(SKIP_UNLESS_EQUAL, MINOR, minor as i32)));
    // An allow rule must cover every access bit that is asked for; a deny rule need match only one.
    let (bits, skip) = match allow {
        true => (ALL_ACCESS & !rule.access, SKIP_UNLESS_EQUAL),
        false => (rule.access, SKIP_IF_EQUAL),
    };
    if bits != 0 {
        let copy = with_source(MOVE_REGISTER, RESULT, ACCESS, 0);
        block.extend([copy, op(AND, RESULT, bits.into()), op(skip, RESULT, 0)]);
    }
    block.extend([op(MOVE, RESULT, allow.into()), op(EXIT, 0, 0)]);
    for (behind, instruction) in (0..).zip(block.iter_mut().rev()) {
        if matches!(instruction.opcode, SKIP_IF_EQUAL | SKIP_UNLESS_EQUAL) {
            instruction.offset = behind;
        }
    }
    block
}

fn op(opcode: u8, target: u8, immediate: i32) -> Instruction {
    Instruction { immediate, ..with_source(opcode, target, 0, 0) }
}

fn with_source(opcode: u8, target: u8, source: u8, offset: i16) -> Instruction {
    let registers =
        if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    Instruction { opcode, registers, offset, immediate: 0 }
}

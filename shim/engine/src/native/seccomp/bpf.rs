//! Classic BPF, as far as seccomp filters use it.

pub const LOAD: u16 = 0x20;
pub const JUMP: u16 = 0x05;
pub const JUMP_IF_EQUAL: u16 = 0x15;
pub const JUMP_IF_ABOVE: u16 = 0x25;
pub const JUMP_IF_AT_LEAST: u16 = 0x35;
pub const AND: u16 = 0x54;
pub const RETURN: u16 = 0x06;
/// Offsets in `struct seccomp_data`.
pub const NUMBER: u32 = 0;
pub const ARCHITECTURE: u32 = 4;

/// A `struct sock_filter`. Jumps count the instructions to skip.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instruction {
    pub code: u16,
    pub if_true: u8,
    pub if_false: u8,
    pub operand: u32,
}

impl Instruction {
    pub fn new(code: u16, operand: u32) -> Self {
        Self::branch(code, operand, 0, 0)
    }

    pub fn branch(code: u16, operand: u32, if_true: u8, if_false: u8) -> Self {
        Self { code, if_true, if_false, operand }
    }

    /// How many instructions a jump skips when the accumulator holds `value`.
    pub fn skip(self, value: u32) -> Option<usize> {
        let holds = match self.code {
            JUMP => return Some(self.operand as usize),
            JUMP_IF_EQUAL => value == self.operand,
            JUMP_IF_ABOVE => value > self.operand,
            JUMP_IF_AT_LEAST => value >= self.operand,
            _ => return None,
        };
        Some(usize::from(if holds { self.if_true } else { self.if_false }))
    }
}

pub fn decode(bytes: &[u8]) -> Vec<Instruction> {
    let decode = |&[c0, c1, if_true, if_false, o0, o1, o2, o3]: &[u8; 8]| {
        let (code, operand) = (u16::from_ne_bytes([c0, c1]), u32::from_ne_bytes([o0, o1, o2, o3]));
        Instruction { code, if_true, if_false, operand }
    };
    bytes.as_chunks().0.iter().map(decode).collect()
}

pub fn encode(program: &[Instruction]) -> Vec<u8> {
    let encode = |it: &Instruction| {
        [&it.code.to_ne_bytes()[..], &[it.if_true, it.if_false], &it.operand.to_ne_bytes()].concat()
    };
    program.iter().flat_map(encode).collect()
}

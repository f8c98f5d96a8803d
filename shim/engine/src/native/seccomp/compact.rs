//! Shortening a filter without changing any of its decisions.
//!
//! The kernel compiles a filter again for every process, in time proportional to its length.
//! libseccomp emits a comparison for each system call that a profile names, although most have
//! adjacent numbers. So the part of the filter that reads only the architecture and the number is
//! evaluated here, once for each range of values that it treats alike, and is replaced by a binary
//! search over those ranges.

use std::collections::{BTreeMap, BTreeSet};

use super::bpf::{AND, ARCHITECTURE, Instruction, JUMP, JUMP_IF_AT_LEAST, LOAD, NUMBER, RETURN};

/// The filter's result for a system call, as far as the architecture and the number decide it.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Return(u32),
    /// The filter continues at this instruction, which loads an argument.
    ContinueAt(usize),
}

/// The first value of each range, with the outcome that holds until the next range begins.
type Ranges<T> = Vec<(u32, T)>;

/// Returns `program` unchanged if it has an unexpected instruction or would not get shorter.
pub fn compact(program: Vec<Instruction>) -> Vec<Instruction> {
    rewrite(&program).filter(|shorter| shorter.len() < program.len()).unwrap_or(program)
}

fn rewrite(program: &[Instruction]) -> Option<Vec<Instruction>> {
    let table = ranges(|architecture| {
        let mut range_end = u32::MAX;
        let numbers = ranges(|number| {
            let (outcome, [last_number, last_architecture]) =
                evaluate(program, [number, architecture])?;
            range_end = range_end.min(last_architecture);
            Some((outcome, last_number))
        })?;
        Some((numbers, range_end))
    })?;

    let outcomes = table.iter().flat_map(|(_, numbers)| numbers);
    let entry_points = outcomes
        .filter_map(|(_, it)| if let Outcome::ContinueAt(at) = it { Some(*at) } else { None });
    let (rest, new_index) = reachable(program, entry_points.collect())?;
    let leaf = |outcome: &Outcome| match *outcome {
        Outcome::Return(action) => vec![(Instruction::new(RETURN, action), None)],
        Outcome::ContinueAt(at) => vec![(Instruction::new(JUMP, 0), new_index.get(&at).copied())],
    };
    let load_then =
        |offset, tree: Code| [vec![(Instruction::new(LOAD, offset), None)], tree].concat();
    let head = load_then(ARCHITECTURE, search(&table, &|it| load_then(NUMBER, search(it, &leaf))));
    let link = |(at, &(instruction, target)): (usize, &(Instruction, Option<usize>))| match target {
        Some(target) => Instruction::new(JUMP, (head.len() - at - 1 + target) as u32),
        None => instruction,
    };
    Some(head.iter().enumerate().map(link).chain(rest).collect())
}

/// Splits all 32-bit values into ranges. `outcome` returns the outcome of a value, and the last
/// value up to which that is known to be the same.
fn ranges<T: PartialEq>(mut outcome: impl FnMut(u32) -> Option<(T, u32)>) -> Option<Ranges<T>> {
    let (mut ranges, mut next): (Ranges<T>, _) = (Vec::new(), Some(0));
    while let Some(first) = next {
        let (outcome, last) = outcome(first)?;
        if ranges.last().is_none_or(|(_, before)| *before != outcome) {
            ranges.push((first, outcome));
        }
        next = last.checked_add(1);
    }
    Some(ranges)
}

/// Evaluates the filter for a system call's number and architecture. Also returns how far each of
/// the two can be raised without changing the result of any comparison on the way.
fn evaluate(program: &[Instruction], call: [u32; 2]) -> Option<(Outcome, [u32; 2])> {
    let (mut at, mut loaded, mut range_end) = (0, None, [u32::MAX; 2]);
    loop {
        let instruction = *program.get(at)?;
        match (instruction.code, instruction.operand) {
            (RETURN, action) => return Some((Outcome::Return(action), range_end)),
            (LOAD, NUMBER) => loaded = Some(0),
            (LOAD, ARCHITECTURE) => loaded = Some(1),
            (LOAD, _) => return Some((Outcome::ContinueAt(at), range_end)),
            (JUMP, skip) => at += skip as usize,
            (_, constant) => {
                let (value, last) = (call[loaded?], &mut range_end[loaded?]);
                at += instruction.skip(value)?;
                // A comparison can change only at its constant, and just above it.
                if value <= constant {
                    *last = (*last).min(value.max(constant.saturating_sub(1)));
                }
            }
        }
        at += 1;
    }
}

/// Instructions, each with the index in the rest of the program to which it is to jump.
type Code = Vec<(Instruction, Option<usize>)>;

/// A binary search for the range that the accumulator is in.
fn search<T>(ranges: &[(u32, T)], leaf: &dyn Fn(&T) -> Code) -> Code {
    let (low, high) = ranges.split_at(ranges.len() / 2);
    if low.is_empty() {
        return high.iter().flat_map(|(_, outcome)| leaf(outcome)).collect();
    }
    let (bound, low) = (high[0].0, search(low, leaf));
    let branch = match u8::try_from(low.len()) {
        Ok(skip) => vec![Instruction::branch(JUMP_IF_AT_LEAST, bound, skip, 0)],
        Err(_) => vec![
            Instruction::branch(JUMP_IF_AT_LEAST, bound, 0, 1),
            Instruction::new(JUMP, low.len() as u32),
        ],
    };
    branch.into_iter().map(|it| (it, None)).chain(low).chain(search(high, leaf)).collect()
}

/// The instructions that are reachable from `entry_points`, and the new index of each. Dropping the
/// others can only shorten jumps, so their offsets still fit.
fn reachable(
    program: &[Instruction],
    mut entry_points: Vec<usize>,
) -> Option<(Vec<Instruction>, BTreeMap<usize, usize>)> {
    let mut kept = BTreeSet::new();
    while let Some(at) = entry_points.pop() {
        let instruction = *program.get(at)?;
        let skips = match instruction.code {
            RETURN => vec![],
            LOAD | AND => vec![0],
            JUMP => vec![instruction.operand as usize],
            _ => instruction
                .skip(0)
                .map(|_| vec![instruction.if_true.into(), instruction.if_false.into()])?,
        };
        if kept.insert(at) {
            entry_points.extend(skips.into_iter().map(|skip| at + 1 + skip));
        }
    }
    let new_index = BTreeMap::from_iter(kept.into_iter().zip(0..));
    let relink = |(&old, &new): (&usize, &usize)| {
        let (instruction, skip) =
            (program[old], |skip: usize| new_index[&(old + 1 + skip)] - new - 1);
        match instruction.code {
            RETURN | LOAD | AND => instruction,
            JUMP => Instruction::new(JUMP, skip(instruction.operand as usize) as u32),
            code => {
                let [if_true, if_false] =
                    [instruction.if_true, instruction.if_false].map(|it| skip(it.into()) as u8);
                Instruction::branch(code, instruction.operand, if_true, if_false)
            }
        }
    };
    Some((new_index.iter().map(relink).collect(), new_index))
}

#[cfg(test)]
mod tests {
    use libseccomp::ScmpSyscall;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::{array, bool, collection, option};
    use serde_json::{Value, json};

    use super::*;
    use crate::native::seccomp::compile::compile;

    const ACTIONS: [&str; 4] =
        ["SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO", "SCMP_ACT_KILL", "SCMP_ACT_LOG"];

    /// Arguments have only these values in either half, so that the rules' conditions are often met.
    const WORDS: [u32; 5] = [0, 1, 2, 0x40, u32::MAX];

    /// The architectures that can share a filter with that of a little-endian host.
    const ARCHITECTURES: [&str; 9] =
        ["X86", "X86_64", "X32", "ARM", "AARCH64", "MIPSEL", "MIPSEL64", "PPC64LE", "RISCV64"];

    /// Their `AUDIT_ARCH_*` values. x32 has that of x86-64.
    #[rustfmt::skip]
    const AUDIT_VALUES: [u32; 8] = [
        0x4000_0003, 0xc000_003e, 0x4000_0028, 0xc000_00b7, 0x4000_0008, 0xc000_0008, 0xc000_0015,
        0xc000_00f3,
    ];

    /// Each constant that either filter compares with, its neighbours, and the ends of all values.
    /// No range can begin or end anywhere else.
    fn boundary_values(programs: [&[Instruction]; 2]) -> BTreeSet<u32> {
        let comparisons =
            programs.into_iter().flatten().filter(|it| [0x15, 0x25, 0x35].contains(&it.code));
        let constants = comparisons.map(|it| it.operand).chain([0]);
        constants.flat_map(|it| [it.wrapping_sub(1), it, it.wrapping_add(1)]).collect()
    }

    /// A BPF interpreter that shares no code with what is tested.
    fn run(program: &[Instruction], data: &[u32; 16]) -> u32 {
        let (mut at, mut value) = (0, 0);
        loop {
            let Instruction { code, if_true, if_false, operand } = program[at];
            let branch = |holds| usize::from(if holds { if_true } else { if_false });
            match code {
                0x06 => return operand,
                0x20 => value = data[operand as usize / 4],
                0x54 => value &= operand,
                0x05 => at += operand as usize,
                0x15 => at += branch(value == operand),
                0x25 => at += branch(value > operand),
                0x35 => at += branch(value >= operand),
                other => panic!("instruction {other:#x}"),
            }
            at += 1;
        }
    }

    fn syscall_names() -> impl Iterator<Item = String> {
        (0..460).filter_map(|number| ScmpSyscall::from(number).get_name().ok())
    }

    /// An entry of a rule's `args`.
    fn condition() -> impl Strategy<Value = Value> {
        let operator = select(&["EQ", "NE", "LT", "GE", "MASKED_EQ"]);
        (0..6, operator, select(&WORDS), select(&WORDS)).prop_map(|(index, op, value, two)| {
            json!({"index": index, "op": format!("SCMP_CMP_{op}"), "value": value, "valueTwo": two})
        })
    }

    /// A rule for one system call. Most rules have the `usual` action, so that ranges form.
    fn rule(name: String, usual: &'static str, conditional: f64) -> impl Strategy<Value = Value> {
        // On x86 these share one number, and their conditions would contradict each other.
        let is_multiplexed =
            (29..=71).contains(&ScmpSyscall::from_name(&name).unwrap().as_raw_syscall());
        let action = prop_oneof![19 => Just(usual), 1 => select(&ACTIONS)];
        (action, option::weighted(conditional, condition())).prop_map(move |(action, condition)| {
            let args = Vec::from_iter(condition.filter(|_| !is_multiplexed));
            json!({"names": [name], "action": action, "args": args})
        })
    }

    /// A profile with rules for few, half or nearly all system calls.
    fn profile() -> impl Strategy<Value = Value> {
        let parameters = (select(&[0.05, 0.5, 0.95]), select(&ACTIONS), 0.001..0.1);
        let rules = parameters.prop_flat_map(|(density, usual, conditional)| {
            Vec::from_iter(
                syscall_names()
                    .map(|name| option::weighted(density, rule(name, usual, conditional))),
            )
        });
        let architectures = ARCHITECTURES.map(|name| {
            bool::weighted(1.0 / 3.0).prop_map(move |on| on.then(|| format!("SCMP_ARCH_{name}")))
        });
        (select(&ACTIONS), architectures, rules).prop_map(|(default, architectures, rules)| {
            json!({
                "defaultAction": default,
                "architectures": Vec::from_iter(architectures.into_iter().flatten()),
                "syscalls": Vec::from_iter(rules.into_iter().flatten()),
            })
        })
    }

    /// Values of `struct seccomp_data`, as words. Their count is prime, so that a system call meets
    /// different ones on each architecture.
    fn seccomp_data() -> impl Strategy<Value = Vec<[u32; 16]>> {
        collection::vec(array::uniform16(prop_oneof![Just(0), select(&WORDS)]), 251)
    }

    #[test]
    fn a_compacted_filter_agrees_with_libseccomp_at_every_boundary_on_every_architecture() {
        berth_fuzz::check_cases(12, (profile(), seccomp_data()), |(profile, samples)| {
            let original = compile(&serde_json::from_value(profile).unwrap()).unwrap();
            let compacted = rewrite(&original).unwrap();

            let numbers = boundary_values([&original, &compacted]);
            let is_near_an_architecture =
                |value: &&u32| AUDIT_VALUES.iter().any(|audit| audit.abs_diff(**value) <= 1);
            let mut samples = samples.into_iter().cycle();
            for &architecture in numbers.iter().filter(is_near_an_architecture).chain(&[0]) {
                for &number in &numbers {
                    for mut data in samples.by_ref().take(2) {
                        (data[0], data[1]) = (number, architecture);
                        assert_eq!(run(&compacted, &data), run(&original, &data), "{data:x?}");
                    }
                }
            }
        });
    }

    #[test]
    fn a_profile_that_allows_most_system_calls_gets_much_shorter() {
        let names = syscall_names().enumerate().filter(|(index, _)| index % 20 != 0);
        let names = Vec::from_iter(names.map(|(_, name)| name));
        let rule = json!({"names": names, "action": "SCMP_ACT_ALLOW"});
        let profile = json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [rule]});
        let original = compile(&serde_json::from_value(profile).unwrap()).unwrap();
        assert!(compact(original.clone()).len() < original.len() / 2);
    }
}

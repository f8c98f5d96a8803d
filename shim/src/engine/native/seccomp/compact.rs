//! Shortening a filter without changing any of its decisions.
//!
//! The kernel compiles a filter anew for every process, in time that follows its length, and
//! libseccomp spends a comparison on each call that a profile names. Most of those are adjacent.
//! So the part of the filter that looks only at the architecture and the number is run here, once
//! for each range that its constants cannot tell apart, and is replaced by a search of those ranges.

use std::collections::{BTreeMap, BTreeSet};

use super::bpf::{AND, ARCHITECTURE, Instruction, JUMP, JUMP_IF_AT_LEAST, LOAD, NUMBER, RETURN};

/// What becomes of a call, as far as its architecture and its number decide that.
#[derive(Clone, Copy, PartialEq)]
enum Landing {
    Return(u32),
    /// The filter goes on by loading an argument, at this index.
    At(usize),
}

/// Each value from a bound up to the next one has the same outcome.
type Ranges<T> = Vec<(u32, T)>;

/// `program` itself, if it has anything unexpected or would get no shorter.
pub fn compact(program: Vec<Instruction>) -> Vec<Instruction> {
    rewrite(&program).filter(|shorter| shorter.len() < program.len()).unwrap_or(program)
}

fn rewrite(program: &[Instruction]) -> Option<Vec<Instruction>> {
    let table = ranges(|architecture| {
        let mut last_alike = u32::MAX;
        let numbers = ranges(|number| {
            let (landing, [last_number, last_architecture]) =
                land(program, [number, architecture])?;
            last_alike = last_alike.min(last_architecture);
            Some((landing, last_number))
        })?;
        Some((numbers, last_alike))
    })?;

    let landings = table.iter().flat_map(|(_, numbers)| numbers);
    let entries =
        landings.filter_map(|(_, it)| if let Landing::At(at) = it { Some(*at) } else { None });
    let (rest, moved) = reachable(program, entries.collect())?;
    let leaf = |landing: &Landing| match *landing {
        Landing::Return(action) => vec![(Instruction::new(RETURN, action), None)],
        Landing::At(at) => vec![(Instruction::new(JUMP, 0), moved.get(&at).copied())],
    };
    let search_of =
        |offset, tree: Code| [vec![(Instruction::new(LOAD, offset), None)], tree].concat();
    let head = search_of(ARCHITECTURE, search(&table, &|it| search_of(NUMBER, search(it, &leaf))));
    let link = |(at, &(instruction, target)): (usize, &(Instruction, Option<usize>))| match target {
        Some(target) => Instruction::new(JUMP, (head.len() - at - 1 + target) as u32),
        None => instruction,
    };
    Some(head.iter().enumerate().map(link).chain(rest).collect())
}

/// Covers all values. `outcome` gives that of a value, and up to which value it is sure to be the same.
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

/// Runs the filter on a call's number and architecture. Also returns how far each of the two could
/// be raised with every comparison on the way coming out the same.
fn land(program: &[Instruction], call: [u32; 2]) -> Option<(Landing, [u32; 2])> {
    let (mut at, mut loaded, mut last_alike) = (0, None, [u32::MAX; 2]);
    loop {
        let instruction = *program.get(at)?;
        match (instruction.code, instruction.operand) {
            (RETURN, action) => return Some((Landing::Return(action), last_alike)),
            (LOAD, NUMBER) => loaded = Some(0),
            (LOAD, ARCHITECTURE) => loaded = Some(1),
            (LOAD, _) => return Some((Landing::At(at), last_alike)),
            (JUMP, skip) => at += skip as usize,
            (_, constant) => {
                let (value, last) = (call[loaded?], &mut last_alike[loaded?]);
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
    let fork = match u8::try_from(low.len()) {
        Ok(skip) => vec![Instruction::branch(JUMP_IF_AT_LEAST, bound, skip, 0)],
        Err(_) => vec![
            Instruction::branch(JUMP_IF_AT_LEAST, bound, 0, 1),
            Instruction::new(JUMP, low.len() as u32),
        ],
    };
    fork.into_iter().map(|it| (it, None)).chain(low).chain(search(high, leaf)).collect()
}

/// The instructions that can follow from `entries`, and the new index of each. Leaving others out
/// only shortens their jumps.
fn reachable(
    program: &[Instruction],
    mut entries: Vec<usize>,
) -> Option<(Vec<Instruction>, BTreeMap<usize, usize>)> {
    let mut kept = BTreeSet::new();
    while let Some(at) = entries.pop() {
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
            entries.extend(skips.into_iter().map(|skip| at + 1 + skip));
        }
    }
    let moved = BTreeMap::from_iter(kept.into_iter().zip(0..));
    let relink = |(&old, &new): (&usize, &usize)| {
        let (instruction, skip) = (program[old], |skip: usize| moved[&(old + 1 + skip)] - new - 1);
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
    Some((moved.iter().map(relink).collect(), moved))
}

#[cfg(test)]
mod tests {
    use libseccomp::ScmpSyscall;
    use serde_json::json;

    use super::super::compile::compile;
    use super::*;

    /// Arguments have only these values in either half, so that the rules' conditions are often met.
    const WORDS: [u32; 5] = [0, 1, 2, 0x40, u32::MAX];

    /// Those that can share a filter with a little-endian machine's own.
    const ARCHITECTURES: [&str; 9] =
        ["X86", "X86_64", "X32", "ARM", "AARCH64", "MIPSEL", "MIPSEL64", "PPC64LE", "RISCV64"];

    /// The kernel's values for them. x32 has that of x86-64.
    #[rustfmt::skip]
    const AUDIT_VALUES: [u32; 8] = [
        0x4000_0003, 0xc000_003e, 0x4000_0028, 0xc000_00b7, 0x4000_0008, 0xc000_0008, 0xc000_0015,
        0xc000_00f3,
    ];

    /// Each constant that either filter compares with, its neighbours, and the ends of all values.
    /// No range can begin or end anywhere else.
    fn edges(programs: [&[Instruction]; 2]) -> BTreeSet<u32> {
        let comparisons =
            programs.into_iter().flatten().filter(|it| [0x15, 0x25, 0x35].contains(&it.code));
        let constants = comparisons.map(|it| it.operand).chain([0]);
        constants.flat_map(|it| [it.wrapping_sub(1), it, it.wrapping_add(1)]).collect()
    }

    /// As the kernel does, and without the code under test.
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

    fn random_filter(rng: &mut fastrand::Rng) -> Vec<Instruction> {
        let (density, conditional) = (rng.choice([0.05, 0.5, 0.95]).unwrap(), rng.f64() / 10.0);
        let actions = ["SCMP_ACT_ALLOW", "SCMP_ACT_ERRNO", "SCMP_ACT_KILL", "SCMP_ACT_LOG"];
        let default = rng.choice(actions);
        let usual = rng.choice(actions);
        let mut rules = Vec::new();
        for name in (0..460).filter_map(|number| ScmpSyscall::from(number).get_name().ok()) {
            let op =
                format!("SCMP_CMP_{}", rng.choice(["EQ", "NE", "LT", "GE", "MASKED_EQ"]).unwrap());
            let arg = json!({"index": rng.u8(..6), "op": op, "value": rng.choice(WORDS), "valueTwo": rng.choice(WORDS)});
            let action = if rng.u8(..20) == 0 { rng.choice(actions) } else { usual };
            // On x86 these share one number, and their rules would contradict each other.
            let is_multiplexed =
                (29..=71).contains(&ScmpSyscall::from_name(&name).unwrap().as_raw_syscall());
            let args = Vec::from_iter((rng.f64() < conditional && !is_multiplexed).then_some(arg));
            rules.extend(
                (rng.f64() < density)
                    .then(|| json!({"names": [name], "action": action, "args": args})),
            );
        }
        let architectures = Vec::from_iter(
            ARCHITECTURES.iter().filter(|_| rng.u8(..3) == 0).map(|it| format!("SCMP_ARCH_{it}")),
        );
        let profile =
            json!({"defaultAction": default, "architectures": architectures, "syscalls": rules});
        compile(&serde_json::from_value(profile).unwrap()).unwrap()
    }

    #[test]
    fn a_shorter_filter_gives_libseccomps_answer_at_every_edge_on_every_architecture() {
        let (mut rng, mut lengths) = (fastrand::Rng::with_seed(8), [0, 0]);
        for _ in 0..12 {
            let original = random_filter(&mut rng);
            let shorter = rewrite(&original).unwrap();
            lengths = [lengths[0] + original.len(), lengths[1] + shorter.len()];
            let numbers = edges([&original, &shorter]);
            let architectures = numbers
                .iter()
                .filter(|&&it| AUDIT_VALUES.iter().any(|value| value.abs_diff(it) <= 1));
            for (&number, &architecture) in
                architectures.chain(&[0]).flat_map(|arch| numbers.iter().map(move |it| (it, arch)))
            {
                for _ in 0..2 {
                    let mut data =
                        [(); 16].map(|()| rng.choice(WORDS).filter(|_| rng.bool()).unwrap_or(0));
                    (data[0], data[1]) = (number, architecture);
                    assert_eq!(run(&shorter, &data), run(&original, &data), "{data:x?}");
                }
            }
        }
        assert!(lengths[1] < lengths[0], "{lengths:?}");
    }
}

//! `berth_config`: CPU sets, cgroup paths, sizes and quoted text.

use std::fmt::Display;
use std::iter::Sum;
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;

use berth_config::{
    CgroupPath, CgroupPathError, CpuListError, CpuSet, Quoted, Size, SizeError, is_unprintable,
    plain,
};
use serde_json::json;

use crate::shape::{Auto, Data, SendError, Serde};
use crate::support::{assert_json, cpus, path};

#[test]
fn types_and_signatures_are_unchanged() {
    implements!([CpuSet]: Data + Default + Display + Serde + FromStr<Err = CpuListError>);
    implements!([CpuSet]: FromIterator<u32> + for<'a> Sum<&'a CpuSet>);
    implements!([&CpuSet]: BitOr<Output = CpuSet> + BitAnd<Output = CpuSet> + Sub<Output = CpuSet>);
    let _: u32 = CpuSet::LIMIT;
    let _: fn(Vec<u64>) -> CpuSet = CpuSet::from_words;
    let _: fn(&CpuSet) -> &[u64] = CpuSet::words;
    let _: fn() -> CpuSet = CpuSet::every;
    let _: fn(&CpuSet) -> usize = CpuSet::len;
    let _: fn(&CpuSet) -> bool = CpuSet::is_empty;
    let _: fn(&CpuSet, u32) -> bool = CpuSet::contains;
    let _: fn(&CpuSet, &CpuSet) -> bool = CpuSet::is_subset;
    let _: fn(&CpuSet, &CpuSet) -> bool = CpuSet::intersects;
    let _: fn(&CpuSet) -> Box<dyn Iterator<Item = u32> + Send + '_> = |set| Box::new(set.iter());
    exhaustive_enum!(CpuListError {
        Syntax(item: Quoted),
        Backwards(first: u32, last: u32),
        TooHigh(number: Quoted),
    });

    implements!([CgroupPath]: Data + Display + Serde + FromStr<Err = CgroupPathError>);
    let _: fn() -> CgroupPath = CgroupPath::root;
    let _: fn(&CgroupPath) -> &str = CgroupPath::relative;
    let _: fn(&CgroupPath) -> &str = CgroupPath::leaf;
    let _: fn(&CgroupPath) -> Option<CgroupPath> = CgroupPath::parent;
    let _: fn(&CgroupPath, &str) -> Result<CgroupPath, CgroupPathError> = CgroupPath::join;
    let _: fn(&CgroupPath, &CgroupPath) -> bool = CgroupPath::is_within;
    let _: fn(&CgroupPath) -> Box<dyn DoubleEndedIterator<Item = &str> + Send + '_> =
        |path| Box::new(path.components());

    implements!([Size]: Data + Copy + Serde + FromStr<Err = SizeError>);
    let _: fn(u64) -> Size = Size;
    let _: fn(Size) -> u64 = |Size(bytes)| bytes;

    implements!([Quoted]: Data + Display);
    let _: fn(&str) -> Quoted = Quoted::new;
    let _: fn(char) -> bool = is_unprintable;
    let _: fn(u32) -> String = plain;

    implements!([CpuListError, CgroupPathError, SizeError]: SendError + Auto + Eq);
}

#[test]
fn cpu_sets_parse_print_and_combine() {
    let (a, b) = (cpus("0-2, 64"), CpuSet::from_iter([2, 3]));
    assert_eq!((a.len(), a.words()), (4, &[7, 1][..]));
    assert_eq!(CpuSet::from_words(vec![7, 1, 0]), a);
    assert_eq!(Vec::from_iter(a.iter()), [0, 1, 2, 64]);
    assert_eq!([&a | &b, &a & &b, &a - &b].map(|set| set.to_string()), ["0-3,64", "2", "0-1,64"]);
    assert_eq!([&a, &b].into_iter().sum::<CpuSet>(), &a | &b);
    assert!(a.contains(64) && a.intersects(&b) && !b.is_subset(&a) && CpuSet::default().is_empty());
    assert_eq!((CpuSet::LIMIT, CpuSet::every().len()), (8192, 8192));
    assert_json(&a, json!("0-2,64"));

    assert_eq!("x".parse::<CpuSet>(), Err(CpuListError::Syntax(Quoted::new("x"))));
    assert_eq!("3-1".parse::<CpuSet>(), Err(CpuListError::Backwards(3, 1)));
    assert_eq!("8192".parse::<CpuSet>(), Err(CpuListError::TooHigh(Quoted::new("8192"))));
}

#[test]
fn cgroup_paths_are_normalised_and_cannot_escape() {
    let nested = path("//a/./b/");
    assert_eq!([nested.relative(), nested.leaf()], ["a/b", "b"]);
    assert_eq!(Vec::from_iter(nested.components().rev()), ["b", "a"]);
    assert_eq!((nested.parent(), CgroupPath::root().parent()), (Some(path("/a")), None));
    assert_eq!(path("/a").join("b").as_ref(), Ok(&nested));
    assert!(nested.is_within(&path("/a")) && !path("/ab").is_within(&path("/a")));
    assert!(nested.join("..").is_err() && "a".parse::<CgroupPath>().is_err());
    assert_json(&nested, json!("/a/b"));
}

#[test]
fn sizes_have_binary_units() {
    assert_eq!("64MiB".parse(), Ok(Size(64 << 20)));
    assert!("1.5g".parse::<Size>().is_err());
    assert_json(&Size(1024), json!(1024));
}

#[test]
fn untrusted_text_is_escaped() {
    assert_eq!(Quoted::new("a\n").to_string(), r#""a\n""#);
    assert_eq!(plain("a\n"), r"a\n");
    assert_eq!(['\x1b', 'é'].map(is_unprintable), [true, false]);
}

//! The part of D-Bus's wire format that managing a scope takes. Both ends are on one machine, so
//! numbers are in its byte order.

use std::io::{self, Read};

use berth_config::CpuSet;

const ORDER: u8 = if cfg!(target_endian = "little") { b'l' } else { b'B' };
const MAX_BYTES: usize = 16 << 20;

// The codes of header fields.
const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const ERROR_NAME: u8 = 4;
const SIGNATURE: u8 = 8;

/// A unit's property, by its D-Bus name.
pub type Property = (&'static str, Value);

/// An argument, or a property's value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Value {
    /// `b`
    Bool(bool),
    /// `t`; the largest means "no limit".
    Number(u64),
    /// `s`
    Text(String),
    /// `ay`
    Bytes(Vec<u8>),
    /// `au`
    Numbers(Vec<u32>),
    /// `a(ss)`
    Pairs(Vec<(String, String)>),
    /// `a(sv)`
    Properties(Vec<Property>),
    /// An empty `a(sa(sv))`.
    NoUnits,
}

/// systemd takes a set as a mask, with the lowest numbers in the first byte.
impl From<&CpuSet> for Value {
    fn from(set: &CpuSet) -> Self {
        Self::Bytes(set.words().iter().flat_map(|word| word.to_le_bytes()).collect())
    }
}

impl Value {
    fn signature(&self) -> &'static str {
        match self {
            Self::Bool(_) => "b",
            Self::Number(_) => "t",
            Self::Text(_) => "s",
            Self::Bytes(_) => "ay",
            Self::Numbers(_) => "au",
            Self::Pairs(_) => "a(ss)",
            Self::Properties(_) => "a(sv)",
            Self::NoUnits => "a(sa(sv))",
        }
    }
}

/// A call of one of the manager's methods.
pub fn call(serial: u32, method: &str, arguments: &[Value]) -> Vec<u8> {
    let mut body = Writer::default();
    arguments.iter().for_each(|argument| body.value(argument));
    let signature: String = arguments.iter().map(Value::signature).collect();
    let fields = [
        (PATH, "o", "/org/freedesktop/systemd1"),
        (INTERFACE, "s", "org.freedesktop.systemd1.Manager"),
        (MEMBER, "s", method),
        (SIGNATURE, "g", &signature),
    ];
    // A method call, with no flags, in version 1.
    let mut head = Writer(vec![ORDER, 1, 0, 1]);
    head.u32(body.0.len() as u32);
    head.u32(serial);
    head.array(8, &fields, |head, &(code, kind, text)| {
        head.0.push(code);
        head.signature(kind);
        if kind == "g" { head.signature(text) } else { head.text(text) }
    });
    head.align(8);
    [head.0, body.0].concat()
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn value(&mut self, value: &Value) {
        match value {
            Value::Bool(flag) => self.u32((*flag).into()),
            Value::Number(number) => {
                self.align(8);
                self.0.extend(number.to_ne_bytes());
            }
            Value::Text(text) => self.text(text),
            Value::Bytes(bytes) => self.array(1, bytes, |this, &byte| this.0.push(byte)),
            Value::Numbers(numbers) => self.array(4, numbers, |this, &number| this.u32(number)),
            Value::Pairs(pairs) => self.array(8, pairs, |this, (first, second)| {
                this.text(first);
                this.text(second);
            }),
            Value::Properties(properties) => self.array(8, properties, |this, (name, value)| {
                this.text(name);
                this.signature(value.signature());
                this.value(value);
            }),
            Value::NoUnits => self.array::<()>(8, &[], |_, ()| {}),
        }
    }

    /// The length leaves out the padding before the first item.
    fn array<T>(&mut self, alignment: usize, items: &[T], write: impl Fn(&mut Self, &T)) {
        self.u32(0);
        let length_end = self.0.len();
        self.align(alignment);
        let start = self.0.len();
        for item in items {
            self.align(alignment);
            write(self, item);
        }
        let length = (self.0.len() - start) as u32;
        self.0[length_end - 4..length_end].copy_from_slice(&length.to_ne_bytes());
    }

    fn text(&mut self, text: &str) {
        self.u32(text.len() as u32);
        self.0.extend(text.bytes().chain([0]));
    }

    fn signature(&mut self, text: &str) {
        self.0.push(text.len() as u8);
        self.0.extend(text.bytes().chain([0]));
    }

    fn u32(&mut self, number: u32) {
        self.align(4);
        self.0.extend(number.to_ne_bytes());
    }

    fn align(&mut self, to: usize) {
        self.0.resize(self.0.len().next_multiple_of(to), 0);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Reply,
    Error,
    Other,
}

/// A message, as far as it concerns a caller with one call under way.
#[derive(Debug, PartialEq, Eq)]
pub struct Incoming {
    pub kind: Kind,
    /// Of the error or the signal.
    pub name: String,
    /// The body's strings, up to its first container.
    pub strings: Vec<String>,
}

impl Incoming {
    pub fn read(socket: &mut impl Read) -> io::Result<Self> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a malformed D-Bus message");
        let mut bytes = vec![0; 16];
        socket.read_exact(&mut bytes)?;
        let length_at =
            |at| Reader { bytes: &bytes, at }.u32().filter(|&length| length < MAX_BYTES);
        let lengths = length_at(4).zip(length_at(12)).filter(|_| bytes[0] == ORDER);
        let (body, fields) = lengths.ok_or_else(malformed)?;
        bytes.resize((16 + fields).next_multiple_of(8) + body, 0);
        socket.read_exact(&mut bytes[16..])?;
        Self::parse(&bytes, 16 + fields).ok_or_else(malformed)
    }

    fn parse(bytes: &[u8], fields_end: usize) -> Option<Self> {
        let mut reader = Reader { bytes, at: 16 };
        let (mut name, mut signature) = ("", "");
        while reader.at < fields_end {
            let code = reader.take(8, 1)?[0];
            let kind = reader.basic(b'g')?.bytes().next()?;
            match (code, reader.basic(kind)?) {
                (MEMBER | ERROR_NAME, text) => name = text,
                (SIGNATURE, text) => signature = text,
                _ => {}
            }
        }
        reader.take(8, 0)?;
        let mut strings = Vec::new();
        for kind in signature.bytes().take_while(|kind| b"osu".contains(kind)) {
            let text = reader.basic(kind)?;
            strings.extend((kind != b'u').then(|| text.to_owned()));
        }
        let kind = match bytes[1] {
            2 => Kind::Reply,
            3 => Kind::Error,
            _ => Kind::Other,
        };
        Some(Self { kind, name: name.to_owned(), strings })
    }
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    /// A string, a path or a signature. A number is passed over.
    fn basic(&mut self, kind: u8) -> Option<&'a str> {
        let length = match kind {
            b's' | b'o' => self.u32()?,
            b'g' => self.take(1, 1)?[0].into(),
            b'u' => return self.u32().map(|_| ""),
            _ => return None,
        };
        str::from_utf8(&self.take(1, length.checked_add(1)?)?[..length]).ok()
    }

    fn u32(&mut self) -> Option<usize> {
        Some(u32::from_ne_bytes(self.take(4, 4)?.try_into().ok()?) as usize)
    }

    fn take(&mut self, alignment: usize, count: usize) -> Option<&'a [u8]> {
        let start = self.at.next_multiple_of(alignment);
        self.at = start.checked_add(count)?;
        self.bytes.get(start..self.at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_above_seven_land_in_later_bytes() {
        let mask = Value::from(&"1,8,16".parse::<CpuSet>().unwrap());
        assert_eq!(mask, Value::Bytes(vec![2, 1, 1, 0, 0, 0, 0, 0]));
    }

    #[test]
    fn fuzz_a_message_is_read_back_and_no_damage_to_it_panics() {
        let message =
            call(1, "Name", &[Value::Text("a".into()), Value::Text("bc".into()), Value::NoUnits]);
        let expected = Incoming {
            kind: Kind::Other,
            name: "Name".into(),
            strings: vec!["a".into(), "bc".into()],
        };
        assert_eq!(Incoming::read(&mut &message[..]).unwrap(), expected);

        berth_fuzz::fuzz_bytes(&[&message], |damaged| {
            let mut rest = damaged;
            if let Ok(Incoming { strings, .. }) = Incoming::read(&mut rest) {
                assert!(strings.len() <= damaged.len() - rest.len());
            }
        });
        assert!((0..message.len()).all(|end| Incoming::read(&mut &message[..end]).is_err()));
    }
}

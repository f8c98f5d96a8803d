//! Messages and descriptors between berth's own processes: a length, then JSON.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_FDS: usize = 4;
const MAX_BYTES: usize = 64 << 20;

/// One end of a socket pair. A message without descriptors is sent by a plain `write`, which any
/// seccomp profile that can run a program allows.
#[derive(Debug)]
pub struct Channel(File);

impl Channel {
    /// Both ends of a new channel.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let (a, b) = rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None)?;
        Ok((a.into(), b.into()))
    }

    /// Sends one message, with at most four descriptors.
    pub fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let body = serde_json::to_vec(message)?;
        let frame = [&(body.len() as u32).to_ne_bytes()[..], &body].concat();
        let mut sent = 0;
        if !fds.is_empty() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !control.push(SendAncillaryMessage::ScmRights(fds)) {
                return Err(io::Error::other("too many descriptors for one message"));
            }
            let bytes = [IoSlice::new(&frame)];
            sent = rustix::net::sendmsg(&self.0, &bytes, &mut control, SendFlags::NOSIGNAL)?;
        }
        (&self.0).write_all(&frame[sent..])
    }

    /// `None` when the other end has closed.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        let mut length = [0; 4];
        let (count, fds) = match self.receive_bytes(&mut length) {
            Ok((0, _)) => return Ok(None),
            // The other end closed with something of ours unread.
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return Ok(None),
            received => received?,
        };
        (&self.0).read_exact(&mut length[count..])?;
        let length = u32::from_ne_bytes(length) as usize;
        if length > MAX_BYTES {
            return Err(io::Error::other("the message is too long"));
        }
        let mut body = vec![0; length];
        (&self.0).read_exact(&mut body)?;
        Ok(Some((serde_json::from_slice(&body)?, fds)))
    }

    /// Receives unframed bytes and the descriptors that came with them.
    pub fn receive_bytes(&self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [IoSliceMut::new(buffer)];
        let received = rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(&self.0, &mut bytes, &mut control, RecvFlags::CMSG_CLOEXEC)
        })?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(rustix::io::Errno::MFILE.into());
        }
        Ok((received.bytes, fds))
    }

    /// Writes the byte that the other end waits for in [`wait_for_sync`](Self::wait_for_sync).
    pub fn sync(&self) -> io::Result<()> {
        (&self.0).write_all(b"!")
    }

    /// Blocks until the other end calls [`sync`](Self::sync). Fails if it closes instead.
    pub fn wait_for_sync(&self) -> io::Result<()> {
        (&self.0).read_exact(&mut [0])
    }

    /// Writes unframed bytes.
    pub fn write_bytes(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.0).write_all(bytes)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for Channel {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into())
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_arrives_with_its_descriptor() {
        let (ours, theirs) = Channel::pair().unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        let sender =
            std::thread::spawn(move || theirs.send(&"x".repeat(1 << 20), &[writer.as_fd()]));
        let (text, mut fds) = ours.receive::<String>().unwrap().unwrap();
        sender.join().unwrap().unwrap();
        assert_eq!((text.len(), fds.len()), (1 << 20, 1));
        File::from(fds.remove(0)).write_all(b"through").unwrap();
        assert_eq!(io::read_to_string(&mut reader).unwrap(), "through");
        assert!(ours.receive::<String>().unwrap().is_none());
    }
}

//! Any bytes on the socket give a message or an error, and a message can be sent again.
#![no_main]

use std::io::Write;
use std::os::unix::net::UnixStream;

use execd_bwrap::{Reply, Request};
use execd_sys::frames::{Incoming, Outgoing};

fn receive<T: serde::de::DeserializeOwned + serde::Serialize>(bytes: &[u8]) {
    let (mut sender, receiver) = UnixStream::pair().unwrap();
    sender.write_all(bytes).unwrap();
    drop(sender);
    let mut incoming = Incoming::default();
    while incoming.fill(&receiver).unwrap() {}
    while let Ok(Some((id, message, fds))) = incoming.next_frame::<T>() {
        Outgoing::new(id, &message, fds.unwrap()).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // More might not fit the socket's buffer.
    let bytes = &bytes[..bytes.len().min(16 << 10)];
    let framed = [&u32::try_from(bytes.len()).unwrap().to_le_bytes()[..], &[0], bytes].concat();
    for bytes in [bytes, &framed] {
        receive::<Request>(bytes);
        receive::<Reply>(bytes);
    }
});

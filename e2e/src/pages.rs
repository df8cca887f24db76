//! What a task serves.

use std::io::{Read, Write};
use std::net::TcpStream;

/// The body of `GET /` on a port of loopback, if the answer is 200.
pub fn page(port: u16) -> Option<String> {
    let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    stream.set_read_timeout(Some(crate::PATIENCE)).ok()?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    Some(answer.strip_prefix("HTTP/1.0 200")?.split_once("\r\n\r\n")?.1.to_owned())
}

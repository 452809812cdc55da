//! A connection to the daemon, with or without TLS, for terminals and tunnels.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::{ClientConfig, ClientConnection};

/// Like a `TcpStream`, it may be non-blocking, and one thread may read it while another writes.
/// rustls's own stream would be locked for as long as either of them waits.
pub struct Stream {
    /// For options and for polling. Reading or writing it would bypass TLS.
    pub socket: TcpStream,
    tls: Option<Box<Tls>>,
}

struct Tls {
    /// It is never held while the socket blocks.
    session: Mutex<ClientConnection>,
    /// Records that the socket has not taken yet.
    unsent: Mutex<Vec<u8>>,
}

impl Stream {
    pub fn plain(socket: TcpStream) -> Self {
        Self { socket, tls: None }
    }

    pub fn secure(mut socket: TcpStream, host: &str, config: Arc<ClientConfig>) -> io::Result<Self> {
        let mut session =
            ClientConnection::new(config, execd_tls::server_name(host)?).map_err(io::Error::other)?;
        while session.is_handshaking() {
            session.complete_io(&mut socket)?;
        }
        Ok(Self { socket, tls: Some(Box::new(Tls { session: session.into(), unsent: Mutex::default() })) })
    }

    /// Tells the far end that no more will come. Reading goes on.
    pub fn end_output(&self) -> io::Result<()> {
        if let Some(tls) = &self.tls {
            tls.session.lock().send_close_notify();
            tls.send(&self.socket)?;
        }
        self.socket.shutdown(Shutdown::Write)
    }
}

impl Tls {
    fn send(&self, mut socket: &TcpStream) -> io::Result<()> {
        let mut unsent = self.unsent.lock();
        while self.session.lock().write_tls(&mut *unsent)? > 0 {}
        while !unsent.is_empty() {
            let written = socket.write(&unsent)?;
            unsent.drain(..written);
        }
        Ok(())
    }
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut socket = &self.socket;
        let Some(tls) = &self.tls else { return socket.read(buffer) };
        loop {
            match tls.session.lock().reader().read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read,
            }
            // This waits without the lock, and the read below then cannot block.
            socket.peek(&mut [0])?;
            let mut session = tls.session.lock();
            session.read_tls(&mut socket)?;
            session.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &self.tls else { return (&self.socket).write(bytes) };
        tls.send(&self.socket)?;
        let taken = tls.session.lock().writer().write(bytes)?;
        // The bytes are taken in any case. The next write or flush meets a failure again.
        let _ = tls.send(&self.socket);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.tls.as_ref().map_or(Ok(()), |tls| tls.send(&self.socket))
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        (&*self).flush()
    }
}

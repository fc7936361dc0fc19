//! The data that rxm exchanges while it connects (`union rxm_cm_data` in rxm.h, version 1).

/// The reject that tells a caller to use the connection that its peer is making.
pub const ALREADY_CONNECTING: [u8; 2] = [1, 2];

/// What a caller sends.
#[derive(Clone, Copy)]
pub struct ConnectData(pub [u8; 24]);

/// What a listener answers.
pub struct AcceptData([u8; 16]);

impl ConnectData {
    pub fn parse(data: &[u8]) -> Option<Self> {
        data.first_chunk().copied().map(Self)
    }

    /// The port of the caller's listener, by which its peers know it.
    pub fn port(&self) -> u16 {
        u16::from_ne_bytes([self.0[4], self.0[5]])
    }

    pub fn process(&self) -> u32 {
        process_in(&self.0[16..])
    }

    /// A request from `port` that makes rxm replace any connection that it has with that address. It
    /// would keep one from the same process, and no process has the number zero.
    pub fn replacing(mut self, port: u16) -> Self {
        self.0[4..6].copy_from_slice(&port.to_ne_bytes());
        let index = connection_id(&self.0[16..]) & u64::from(u32::MAX);
        self.0[16..].copy_from_slice(&index.to_ne_bytes());
        self
    }

    /// The request that the listener at `port` would make in place of answering with `accept`.
    pub fn reversed(mut self, port: u16, accept: &AcceptData) -> Self {
        self.0[4..6].copy_from_slice(&port.to_ne_bytes());
        // These say whether it uses flow control, and how it knows the connection.
        self.0[6] = accept.0[12];
        self.0[16..].copy_from_slice(&accept.0[..8]);
        self
    }
}

impl AcceptData {
    pub fn parse(data: &[u8]) -> Option<Self> {
        data.first_chunk().copied().map(Self)
    }

    pub fn process(&self) -> u32 {
        process_in(&self.0)
    }
}

/// The high half of a connection's id is a process, and the low half an index.
fn connection_id(bytes: &[u8]) -> u64 {
    bytes.first_chunk().copied().map_or(0, u64::from_ne_bytes)
}

fn process_in(bytes: &[u8]) -> u32 {
    (connection_id(bytes) >> 32) as u32
}

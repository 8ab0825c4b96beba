//! A client's connection, as the requests on it see it.

mod activity;
mod client;
mod socket;
mod tunnel;

pub use self::activity::{Activity, CloseReason};
pub use self::client::{Busy, ClientConnection, close_after};
pub use self::socket::{PeerState, Socket, SocketIo};
pub use self::tunnel::Tunnel;

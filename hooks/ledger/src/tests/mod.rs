//! The ledger against a fake host, with a crash after every step. These tests need no root.

mod crashes;
mod fake;
mod holds;
mod scenario;

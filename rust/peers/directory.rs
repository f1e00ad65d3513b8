//! How the peers of a heap first hear of each other.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Deadline;
use crate::{Error, Result};

/// A store of small values that the peers of one heap share, and that no other job can see.
pub trait Directory: Send + Sync {
    /// Stores `value` under `key`. Each key is written once.
    fn publish(&self, key: &str, value: &[u8]) -> Result<()>;

    /// The value of `key`, if it has been published. It does not wait.
    fn lookup(&self, key: &str) -> Result<Option<Vec<u8>>>;

    /// The `host:port` that keeps the store, if there is one. The interface that reaches it is
    /// taken to reach the peers on other hosts too.
    fn coordinator(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Waits for the value of `key`. `awaited()` names who is to publish it.
    fn wait_for(&self, key: &str, awaited: &dyn Fn() -> String) -> Result<Vec<u8>> {
        let deadline = Deadline::start();
        loop {
            if let Some(value) = self.lookup(key)? {
                return Ok(value);
            }
            deadline.check(awaited)?;
            std::thread::sleep(deadline.pause());
        }
    }

    /// Publishes the outcome of one step of the set-up for `peer`: its data, or its error.
    fn tell(&self, topic: &str, peer: usize, outcome: Result<&[u8], &Error>) -> Result<()> {
        let entry = match outcome {
            Ok(told) => [&[0], told].concat(),
            Err(error) => [&[1], error.to_string().as_bytes()].concat(),
        };
        self.publish(&format!("{topic}/{peer}"), &entry)
    }

    /// Waits for the outcome that `peer` published with [`Self::tell`]: its data, or the text of
    /// its error. A timeout's message calls the peer `name`.
    fn hear(&self, topic: &str, peer: usize, name: &str) -> Result<Result<Vec<u8>, String>> {
        Ok(
            match &self.wait_for(&format!("{topic}/{peer}"), &|| name.into())?[..] {
                [0, told @ ..] => Ok(told.to_vec()),
                entry => Err(String::from_utf8_lossy(&entry[entry.len().min(1)..]).into()),
            },
        )
    }
}

/// A directory for peers that are threads of one process.
#[derive(Default)]
pub struct LocalDirectory(Mutex<HashMap<String, Vec<u8>>>);

impl Directory for LocalDirectory {
    fn publish(&self, key: &str, value: &[u8]) -> Result<()> {
        self.0.lock().insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    fn lookup(&self, key: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.0.lock().get(key).cloned())
    }
}

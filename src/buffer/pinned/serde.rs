//! A pinned vector as a serde sequence.

use super::PinnedVec;
use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error, SeqAccess, Visitor};
use serde::{Serialize, Serializer};
use std::fmt;

impl<T: Serialize> Serialize for PinnedVec<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_slice().serialize(serializer)
    }
}

/// Appends a sequence. `Deserialize` itself would have no adaptor to allocate from. After an error,
/// the elements already read stay.
impl<'de, T: Deserialize<'de>> DeserializeSeed<'de> for &mut PinnedVec<T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(Appender(self))
    }
}

struct Appender<'a, T>(&'a mut PinnedVec<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Appender<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a sequence")
    }

    // The input's own count is not trusted with pinned memory.
    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(element) = elements.next_element()? {
            self.0.try_push(element).map_err(A::Error::custom)?;
        }
        Ok(())
    }
}

//! Which devices may use the memory. Each mapping has its own list, whereas separate allocations
//! follow their context's.

use super::api::{Access, Address, Api, Location, status};
use super::context::Context;
use super::{INVALID_DEVICE, LOCATION_DEVICE, NO_SUCH_DEVICE};
use crate::sync::Mutex;
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ffi::c_int;

const READ_WRITE: c_int = 3;
const ALREADY_ENABLED: c_int = 704;

pub struct Peers {
    api: &'static Api,
    /// Under one lock, so that no mapping misses a grant, and none is granted as it goes.
    grants: Mutex<Grants>,
}

#[derive(Default)]
struct Grants {
    devices: Vec<Location>,
    /// The size of each mapping, by its start.
    mappings: BTreeMap<Address, usize>,
}

impl Peers {
    pub fn new(api: &'static Api) -> Self {
        Self { api, grants: Mutex::default() }
    }

    /// # Safety
    /// The range is mapped.
    unsafe fn set_access(&self, start: Address, size: usize, to: &[Location]) -> Result<()> {
        let access: Vec<_> =
            to.iter().map(|&location| Access { location, flags: READ_WRITE }).collect();
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemSetAccess(start, size, access.as_ptr(), access.len()) }
    }

    /// Opens a new mapping to `owners` and to the peers.
    ///
    /// # Safety
    /// The range is one mapping, which only [`Self::unmap`] will undo.
    pub unsafe fn admit(&self, start: Address, size: usize, owners: &[Location]) -> Result<()> {
        let mut grants = self.grants.lock();
        // SAFETY: the caller's promise.
        unsafe { self.set_access(start, size, &[owners, &grants.devices].concat()) }?;
        grants.mappings.insert(start, size);
        Ok(())
    }

    /// # Safety
    /// The range is one mapping, which nothing uses.
    pub unsafe fn unmap(&self, start: Address, size: usize) -> Result<()> {
        let mut grants = self.grants.lock();
        // SAFETY: the caller's promise.
        unsafe { self.api.cuMemUnmap(start, size) }?;
        grants.mappings.remove(&start);
        Ok(())
    }

    /// Opens the memory of `context`, whose device has that number and location, to another device.
    pub fn add(
        &self,
        context: &Context,
        (number, own): (u32, Location),
        ordinal: u32,
    ) -> Result<()> {
        let (api, mut device, mut can_reach) = (self.api, 0, 0);
        // SAFETY: the call only writes through the reference.
        let found = unsafe { api.cuDeviceGet(&mut device, ordinal.cast_signed()) };
        if status(&found) == Some(INVALID_DEVICE) {
            return Err(Error::NoDevice { device: ordinal, reason: NO_SUCH_DEVICE });
        }
        found?;
        let mut grants = self.grants.lock();
        if grants.devices.iter().chain([&own]).any(|known| known.id == device) {
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { api.cuDeviceCanAccessPeer(&mut can_reach, device, own.id) }?;
        if can_reach == 0 {
            return Err(Error::NoPeerAccess { device: number, peer: ordinal });
        }
        // SAFETY: our context is alive.
        let enable = || unsafe { api.cuCtxEnablePeerAccess(context.handle(), 0) };
        let enabled = Context::retain(api, device)?.enter(enable);
        if status(&enabled) != Some(ALREADY_ENABLED) {
            enabled?;
        }
        let peer = Location { kind: LOCATION_DEVICE, id: device };
        // SAFETY: the lock keeps each of them mapped.
        let open = |(&start, &size)| unsafe { self.set_access(start, size, &[peer]) };
        context.enter(|| grants.mappings.iter().try_for_each(open))?;
        grants.devices.push(peer);
        Ok(())
    }
}

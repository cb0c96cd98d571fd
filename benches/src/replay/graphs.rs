//! The device memory that a trace takes as a graph.

use super::Player;
use crate::trace::{ALIGN, Op, Trace};
use anyhow::Result;
use std::alloc::Layout;
use streamalloc::{GraphGroup, MemoryPlacement::Gpu, MemoryPool};

/// Graphs in a group. The `n`th has the trace's sizes times `n / BATCHES`.
const BATCHES: usize = 6;

/// Peak reserved bytes, with all of the trace on one stream.
pub struct GraphFootprints {
    /// With no capture.
    pub direct: usize,
    /// As one graph.
    pub captured: usize,
    /// With smaller copies of itself in one group, captured from the smallest up, and down.
    pub grouped: [usize; 2],
}

/// Each figure comes from a new pool.
pub fn graph_footprints(
    new_pool: impl Fn() -> Result<MemoryPool>,
    trace: &Trace,
) -> Result<GraphFootprints> {
    let scaled = |batch: usize| -> Result<Vec<Op>> {
        let scale = |op: &Op| {
            let size =
                (op.layout.size() as u128 * batch as u128).div_ceil(BATCHES as u128) as usize;
            Ok(Op { layout: Layout::from_size_align(size, ALIGN)?, stream: 0, ..*op })
        };
        trace.ops.iter().map(scale).collect()
    };
    let peak = |batches: &[usize]| -> Result<usize> {
        let (pool, group, mut graphs) = (new_pool()?, GraphGroup::new(), Vec::new());
        let (device, streams) = (pool.device(), [pool.create_stream()?]);
        _ = streams[0].launch_handle();
        let play = |batch| Ok(Player::new(&device, trace, &streams).steps(&scaled(batch)?)?);
        match *batches {
            [] => play(BATCHES)?,
            [batch] => graphs.push(streams[0].capture::<_, anyhow::Error>(|| play(batch))?),
            _ => {
                for &batch in batches {
                    graphs.push(group.capture(&streams[0], || play(batch))?);
                }
            }
        }
        Ok(pool.stats(Gpu).peak_reserved_bytes)
    };
    let [up, down] = [Vec::from_iter(1..=BATCHES), Vec::from_iter((1..=BATCHES).rev())];
    let grouped = [peak(&up)?, peak(&down)?];
    Ok(GraphFootprints { direct: peak(&[])?, captured: peak(&[BATCHES])?, grouped })
}

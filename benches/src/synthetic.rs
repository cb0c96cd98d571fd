//! Seeded traces in shapes that the recorded ones lack, so that policies are not tuned to a file.

use crate::trace::{Recorder, Trace};
use fastrand::Rng;
use std::collections::VecDeque;

/// A block's name and stream.
type Block = (u64, u64);

struct Maker {
    recorder: Recorder,
    rng: Rng,
    blocks: u64,
}

impl Maker {
    fn make(name: &str, seed: u64, shape: impl FnOnce(&mut Self)) -> Trace {
        let mut maker =
            Self { recorder: Recorder::default(), rng: Rng::with_seed(seed), blocks: 0 };
        shape(&mut maker);
        maker.recorder.finish(name)
    }

    fn allocate(&mut self, size: usize, stream: u64) -> Block {
        self.blocks += 1;
        self.recorder.allocate(self.blocks, size, stream).expect("each block has a new name");
        (self.blocks, stream)
    }

    fn free(&mut self, (block, stream): Block) {
        self.recorder.free(block, stream).expect("each block is freed once");
    }

    /// Equally likely in each doubling.
    fn size(&mut self, least: usize, most: usize) -> usize {
        (least as f64 * (most as f64 / least as f64).powf(self.rng.f64())) as usize
    }

    fn churn(
        &mut self,
        live: usize,
        steps: usize,
        sizes: [usize; 2],
        pick: impl Fn(&mut Rng) -> u64,
    ) {
        let mut blocks = Vec::new();
        for _ in 0..live + steps {
            if blocks.len() == live {
                let victim = blocks.swap_remove(self.rng.usize(..live));
                self.free(victim);
            }
            let (size, stream) = (self.size(sizes[0], sizes[1]), pick(&mut self.rng));
            blocks.push(self.allocate(size, stream));
        }
    }
}

/// `live` blocks of `least` to `most` bytes on some streams, `steps` of them replaced at random.
pub fn churn(
    name: &str,
    seed: u64,
    live: usize,
    steps: usize,
    sizes: [usize; 2],
    streams: u64,
) -> Trace {
    Maker::make(name, seed, |maker| maker.churn(live, steps, sizes, |rng| rng.u64(..streams)))
}

/// As [`churn`], with one block in 16 on a side stream. The main stream is number 0.
pub fn main_and_side(seed: u64, live: usize, steps: usize, sizes: [usize; 2]) -> Trace {
    Maker::make("main-and-side", seed, |maker| {
        // Streams are numbered as they appear.
        maker.allocate(sizes[0], 0);
        maker.churn(live, steps, sizes, |rng| u64::from(rng.u8(..16) == 0));
    })
}

/// A queue of `depth` blocks, as a loader has.
pub fn queue(name: &str, seed: u64, depth: usize, sizes: [usize; 2]) -> Trace {
    Maker::make(name, seed, |maker| {
        let mut blocks = VecDeque::new();
        for _ in 0..4000 {
            if let Some(oldest) = (blocks.len() == depth).then(|| blocks.pop_front()).flatten() {
                maker.free(oldest);
            }
            let size = maker.size(sizes[0], sizes[1]);
            blocks.push_back(maker.allocate(size, 0));
        }
    })
}

/// Activations that pile up and unwind, with temporaries, over batches of varying length.
fn training(seed: u64) -> Trace {
    Maker::make("own-training", seed, |maker| {
        let widths: Vec<_> = (0..60).map(|_| maker.size(1 << 10, 1 << 16)).collect();
        widths.iter().for_each(|width| _ = maker.allocate(width * 256, 0));
        for _ in 0..30 {
            let length = maker.rng.usize(200..1500);
            let mut saved = Vec::new();
            for width in &widths {
                let scratch = maker.allocate(width * length * 2, 0);
                saved.push([maker.allocate(width * length, 0), maker.allocate(length * 8, 0)]);
                maker.free(scratch);
            }
            let mut gradients = Vec::new();
            for (width, blocks) in widths.iter().zip(saved).rev() {
                let scratch = maker.allocate(width * length, 0);
                gradients.push(maker.allocate(width * 256, 0));
                blocks.into_iter().chain([scratch]).for_each(|block| maker.free(block));
            }
            gradients.into_iter().for_each(|block| maker.free(block));
        }
    })
}

/// Interleaved requests whose caches are replaced by longer ones at each step.
fn serving(seed: u64) -> Trace {
    Maker::make("own-serving", seed, |maker| {
        let mut requests: Vec<(usize, Option<Block>)> = vec![(0, None); 48];
        for _ in 0..8000 {
            let (length, cache) = &mut requests[maker.rng.usize(..48)];
            let is_new = cache.is_none() || maker.rng.usize(..40) == 0;
            *length = if is_new { maker.size(16, 2048) } else { *length + 1 };
            let logits = maker.allocate(128_000, 0);
            let old = cache.replace(maker.allocate(*length * 24_576, 0));
            old.into_iter().chain([logits]).for_each(|block| maker.free(block));
        }
    })
}

/// One trace of each shape. Each name has `own` in it, and its start picks its targets in `compare`.
pub fn all(seed: u64) -> Vec<Trace> {
    vec![
        training(seed),
        serving(seed),
        churn("own-mixed", seed, 3000, 15_000, [64, 8 << 20], 1),
        churn("own-streams", seed, 600, 10_000, [1 << 10, 16 << 20], 8),
        churn("streams-own-2", seed, 300, 10_000, [4 << 10, 32 << 20], 2),
        churn("streams-own-16", seed, 500, 10_000, [512, 24 << 20], 16),
        churn("many-streams-own-200", seed, 1000, 10_000, [256, 8 << 20], 200),
        churn("churn-own", seed, 10_000, 15_000, [8, 16 << 10], 1),
        queue("staging-own", seed, 64, [16 << 10, 4 << 20]),
    ]
}

//! Seeded random operations against the shadow model. `MODEL_SEEDS` sets how many runs.

use crate::model;
use crate::support::Rig;
use crate::support::target::Target;

on_every_back_end!(random_operations_agree_with_the_model);
on_simulator_and_gpu!(random_transfers_agree_with_plain_vectors);

fn seeds(on_simulator: bool) -> u64 {
    let default = if on_simulator { 60 } else { 12 };
    std::env::var("MODEL_SEEDS").map_or(default, |seeds| seeds.parse().unwrap())
}

fn random_transfers_agree_with_plain_vectors(rig: &Rig) {
    let seeds = seeds(matches!(rig, Rig::Simulator(_)));
    let checked: usize =
        (0..seeds).map(|seed| model::buffers::run(rig, &model::seeded_input(seed))).sum();
    assert!(checked > 10_000 * seeds as usize, "many values should be checked");
}

fn random_operations_agree_with_the_model(target: Target) {
    let seeds = seeds(target.simulator().is_some());
    let served: usize = (0..seeds).map(|seed| model::run(target, &model::seeded_input(seed))).sum();
    assert!(served > 100 * seeds as usize, "most allocations should succeed");
}

//! Pipeline schedules against the formulas of Narayanan et al. (2021), and where stages lie on a cluster.

use itertools::{Itertools, iproduct};
use shardwise_cost::{Cluster, Lap, Machine, Schedule, Stages, Turn};
use shardwise_spmd::Software;

#[test]
fn equal_chunks_have_the_textbook_bubble_and_memory() {
    for (stages, interleave, rounds) in iproduct!([2, 3, 8], [1, 2, 5], [2, 3, 7]) {
        let schedule = Schedule { stages, interleave, microbatches: stages * rounds };
        let lap = |turn: Turn| Lap { seconds: if turn.is_backward { 2.0 } else { 1.0 }, ..Lap::default() };
        let end = schedule.play(lap, |_, _| ())[0];
        assert_eq!(end, 3.0 * (interleave * schedule.microbatches + stages - 1) as f64, "{schedule:?}");
        let on_first: u64 = schedule.in_flight().into_iter().step_by(stages).sum();
        assert_eq!(on_first as usize, if interleave == 1 { stages } else { stages * interleave + stages - 1 });
    }
}

#[test]
fn every_valid_schedule_takes_each_turn_once_and_in_order() {
    let all = iproduct!(1..6, 1..4, 1..14).map(|(stages, interleave, microbatches)| Schedule {
        stages,
        interleave,
        microbatches,
    });
    for schedule in all.filter(|own| own.is_valid()) {
        let (chunks, mut taken) = (schedule.stages * schedule.interleave, Vec::new());
        schedule.play(
            |turn| Lap { seconds: 1.0 + turn.chunk as f64, send_seconds: 0.5, earliest: 0.0 },
            |turn, end| taken.push((end, turn)),
        );
        taken.sort_by(|a, b| a.0.total_cmp(&b.0));
        let way =
            (0..chunks).map(|chunk| (chunk, false)).chain((0..chunks).rev().map(|chunk| (chunk, true))).collect_vec();
        for microbatch in 0..schedule.microbatches {
            let own = taken.iter().filter(|(_, turn)| turn.microbatch == microbatch);
            assert_eq!(own.map(|(_, turn)| (turn.chunk, turn.is_backward)).collect_vec(), way, "{schedule:?}");
        }
    }
}

#[test]
fn thirty_two_stages_on_four_nodes_cross_between_nodes_three_times() {
    let cluster = Cluster::load("h100:32").unwrap();
    let crossings = |mesh: &str, stages: Stages| {
        let machine = Machine::new(&cluster, &mesh.parse().unwrap(), stages, Software::default());
        (1..stages.count as u32).filter(|&stage| machine.level_between(stage - 1, stage) > 0).collect_vec()
    };
    assert_eq!(crossings("1", Stages { count: 32, axis: 0 }), [8, 16, 24]);
    assert_eq!(crossings("4x2", Stages { count: 4, axis: 0 }), [1, 2, 3]);
    assert_eq!(crossings("4x2", Stages { count: 4, axis: 1 }), [0; 0]);
}

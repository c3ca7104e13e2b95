//! A program's time and memory, charged to its planned operators.

use index_vec::{IndexVec, index_vec};
use shardwise_graph::OperatorId;
use shardwise_spmd::{Flow, Phase, Program, When};

use crate::Machine;
use crate::durations::durations;
use crate::memory::lives;
use crate::timeline::exchange_axes;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Account {
    /// What the device takes for one microbatch, in each pass, if it never waits for the background.
    pub seconds: [f64; 2],
    /// Held through the step.
    pub lasting_bytes: f64,
    /// Held for each microbatch between its passes.
    pub kept_bytes: f64,
}

impl std::ops::AddAssign for Account {
    fn add_assign(&mut self, other: Self) {
        self.seconds = [0, 1].map(|pass| self.seconds[pass] + other.seconds[pass]);
        self.lasting_bytes += other.lasting_bytes;
        self.kept_bytes += other.kept_bytes;
    }
}

pub fn accounts(program: &Program, flow: &Flow, machine: &Machine) -> IndexVec<OperatorId, Account> {
    let mut accounts = index_vec![Account::default(); flow.roles.len().max(1)];
    for (step, seconds) in program.steps.iter().zip(durations(program, flow, machine)) {
        let share = match exchange_axes(&step.action, machine) {
            _ if step.when != When::Each || step.phase == Phase::Optimizer => 0.0,
            Some(_) if step.background => machine.profile.interference,
            Some(_) => machine.profile.exchange,
            None => 1.0,
        };
        accounts[step.serves].seconds[usize::from(step.phase != Phase::Forward)] += share * seconds;
    }
    for (buffer, first, last) in lives(program) {
        let (own, [first, last]) = (&program.buffers[buffer], [first, last].map(|index| &program.steps[index]));
        if own.resident {
            accounts[first.serves].lasting_bytes += own.bytes as f64;
        } else if first.phase != last.phase {
            accounts[first.serves].kept_bytes += own.bytes as f64;
        }
    }
    accounts
}

//! `shardwise op`.

use std::path::PathBuf;

use clap::Args;
use serde_json::Value;
use shardwise::op::{Attributes, Input, Operator};
use shardwise::{Cluster, Cuts, Error, Objective};

use crate::values::objectives;

#[derive(Args)]
pub struct OpArgs {
    /// An ONNX or MindSpore operator name, such as MatMul
    kind: String,
    /// A shape such as 64x128, scalar, or ?16x8 for at most 16 rows; then :TYPE if not f32, and :param for a trainable
    /// parameter or :grad for an activation that needs a gradient
    #[arg(long = "input", value_name = "SHAPE")]
    inputs: Vec<Input>,
    /// An attribute with its value in JSON, such as axis=0 or perm=[1,0]
    #[arg(long = "attr", value_name = "NAME=VALUE", value_parser = attribute)]
    attributes: Vec<(String, Value)>,
    /// A file that declares the operator's rule, such as `MyMatMul: m k, k n -> m n`
    #[arg(long, value_name = "FILE")]
    rules: Option<PathBuf>,
    /// How many devices run the operator [default: the cluster's]
    #[arg(long, value_name = "N", required_unless_present = "cluster")]
    devices: Option<u64>,
    /// A cut count for each dimension of each input, such as '[[2,4],[4,1]]' [default: list all, cheapest first]
    #[arg(long)]
    strategy: Option<Cuts>,
    /// A cut count for each dimension of each output
    #[arg(long, value_name = "STRATEGY", requires = "strategy")]
    out_strategy: Option<Cuts>,
    /// The device whose shards to show
    #[arg(long, value_name = "N", default_value = "0", requires = "strategy")]
    rank: u64,
    /// A preset or a cluster file (.toml), with or without a device count
    #[arg(long, default_value = "h100")]
    cluster: String,
    /// What to rank strategies by
    #[arg(long, default_value = "time", ignore_case = true, value_parser = objectives())]
    objective: Objective,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
}

/// Python's tuples and booleans are read too. Any other value that is no JSON is text, so that `mode=mean` needs no quotes.
fn attribute(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, as in axis=0")?;
    let python = || serde_json::from_str(&value.to_lowercase().replace(",)", "]").replace('(', "[").replace(')', "]"));
    Ok((
        name.trim().to_owned(),
        serde_json::from_str(value).or_else(|_| python()).unwrap_or_else(|_| value.trim().into()),
    ))
}

impl OpArgs {
    fn cluster(&self) -> Result<Cluster, Error> {
        let count = self.cluster.rsplit_once(':').and_then(|(_, count)| count.trim().parse::<u64>().ok());
        match (self.devices, count) {
            (Some(devices), None) => Ok(Cluster::load(&format!("{}:{devices}", self.cluster))?),
            (Some(devices), Some(count)) if devices != count => {
                Err(Error::Options(format!("--devices gives {devices} devices and --cluster {count}: keep one count")))
            }
            _ => Ok(Cluster::load(&self.cluster)?),
        }
    }

    fn operator(&self) -> Result<Operator, Error> {
        let mut attributes = Attributes::new();
        for (name, value) in &self.attributes {
            if let Some(other) = attributes.insert(name.clone(), value.clone()).filter(|other| other != value) {
                return Err(Error::Options(format!("--attr gives {name} both {other} and {value}: keep one")));
            }
        }
        Operator::new(&self.kind, &self.inputs, &attributes, self.rules.as_deref())
    }
}

pub fn run(args: &OpArgs) -> Result<String, Error> {
    let (cluster, operator) = (args.cluster()?, args.operator()?);
    let Some(strategy) = &args.strategy else {
        let ranking = operator.strategies(&cluster, args.objective)?;
        return Ok(if args.json { ranking.to_json() } else { shardwise_report::ranking(&ranking) });
    };
    let answer = operator.cut(&cluster, strategy, args.out_strategy.as_ref(), args.rank)?;
    Ok(if args.json { answer.to_json() } else { shardwise_report::operator(&answer) })
}

//! The user's file of rules: `NAME: RULE` on each line.

use std::{cell::Cell, path::Path};

use itertools::Itertools;
use shardwise_graph::{
    Graph, Op, Source, TensorId, TensorType,
    ops::{Declared, Notation},
};

use crate::{
    ImportError, NamePattern,
    error::{Result, ensure, error},
};

const BATCH_PARALLEL: &str = "batch-parallel";
const MOST_RULES: usize = 10_000;
const LONGEST_RULE: usize = 10_000;

#[derive(Default)]
pub(crate) struct Rules(Vec<Declaration>);

pub(crate) struct Declaration {
    /// The file and the line.
    place: String,
    /// An operator's kind, perhaps after its domain and a dot.
    name: String,
    /// `None` is batch-parallel.
    notation: Option<Notation>,
    is_used: Cell<bool>,
}

impl Rules {
    pub fn read(path: &Path) -> Result<Self> {
        let text = shardwise_text::read(path);
        let text = text.map_err(|cause| error!("cannot read the rules in {}: {cause}", path.display()))?;
        Self::parse(&text, path)
    }

    /// Errors name `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut rules = Self::default();
        for (number, line) in shardwise_text::lines(text, |line| line.find('#')) {
            let place = format!("{}:{number}", path.display());
            rules.add(line, &place).map_err(|cause| error!("{place}: {cause}"))?;
        }
        Ok(rules)
    }

    fn add(&mut self, line: &str, place: &str) -> Result<()> {
        ensure!(line.len() <= LONGEST_RULE, "a rule may have at most {LONGEST_RULE} characters");
        ensure!(self.0.len() < MOST_RULES, "a file may have at most {MOST_RULES} rules");
        let line = line.replace("::", ".");
        let parts = line.split_once(':').map(|(name, rule)| (name.trim(), rule.trim()));
        let (name, rule) = parts.filter(|(name, _)| !name.is_empty()).ok_or_else(|| {
            error!("write an operator's name, a colon and its rule, as in `MyMatMul: m k, k n -> m n`")
        })?;
        if let Some(earlier) = self.named(name) {
            return Err(error!("`{name}` has a rule already, at {}; keep one", earlier.place));
        }
        let is_batch_parallel = rule.replace(['_', ' '], "-").eq_ignore_ascii_case(BATCH_PARALLEL);
        let forms = format!("`{BATCH_PARALLEL}` nor factor notation such as `m k, k n -> m n`");
        ensure!(is_batch_parallel || rule.contains("->"), "`{rule}` is neither {forms}");
        let notation = if is_batch_parallel { None } else { Some(rule.parse()?) };
        self.0.push(Declaration {
            place: place.to_owned(),
            name: name.to_owned(),
            notation,
            is_used: Cell::new(false),
        });
        Ok(())
    }

    fn named(&self, name: &str) -> Option<&Declaration> {
        self.0.iter().find(|declaration| declaration.name == name)
    }

    /// A rule that names the domain comes before one that does not.
    pub fn find(&self, domain: &str, kind: &str) -> Option<&Declaration> {
        let domain = if domain.is_empty() { "ai.onnx" } else { domain };
        self.named(&format!("{domain}.{kind}")).or_else(|| self.named(kind))
    }

    /// Replaces the rules of the known operators that the file names, and checks that every line had an effect.
    pub fn finish(&self, graph: &mut Graph) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        for id in graph.operators.indices() {
            let operator = &graph.operators[id];
            let is_known = !matches!(operator.op, Op::Opaque { .. } | Op::Declared(_));
            if let Some(declaration) = self.find("", operator.op.kind()).filter(|_| is_known) {
                let declared = declaration.apply(operator.op.clone(), graph, &operator.inputs);
                graph.operators[id].op = declared.map_err(|cause| error!("operator `{}`: {cause}", operator.name))?;
            }
        }
        let Some(unused) = self.0.iter().find(|declaration| !declaration.is_used.get()) else { return Ok(()) };
        let ops = || graph.operators.iter().map(|operator| &operator.op);
        let hint = match ops().filter(|op| !op.has_rule()).map(Op::kind).unique().join(", ") {
            unknown if !unknown.is_empty() => format!("those without a rule are {unknown}"),
            _ => format!("the nearest are {}", NamePattern::new(&unused.name).nearest(ops().map(Op::kind))),
        };
        Err(error!("the rule for `{}` at {} matches no operator; {hint}", unused.name, unused.place))
    }
}

impl Declaration {
    /// What the rule says of the outputs, when it says enough.
    pub fn output_types(&self, inputs: &[&TensorType]) -> Result<Option<Vec<TensorType>>> {
        let types = self.notation.as_ref().map(|notation| notation.output_types(inputs));
        types.transpose().map_err(|cause| self.misfit(cause.into()))
    }

    pub fn output_type(&self, output: usize, inputs: &[&TensorType]) -> Result<Option<TensorType>> {
        let Some(types) = self.output_types(inputs)? else { return Ok(None) };
        types.into_iter().nth(output).map(Some).ok_or_else(|| self.misfit(error!("the rule has no output {output}")))
    }

    /// `original` under this rule. `graph` has at least the operators before it.
    pub fn apply(&self, original: Op, graph: &Graph, inputs: &[TensorId]) -> Result<Op> {
        self.is_used.set(true);
        let types = graph.types(inputs);
        let declare = || {
            let notation = match &self.notation {
                Some(notation) => notation.clone(),
                None => batch_parallel(graph, inputs, &original.infer(&types)?)?,
            };
            let op = Op::from(Declared { notation, original: Box::new(original) });
            op.infer(&types)?;
            Ok(op)
        };
        declare().map_err(|cause| self.misfit(cause))
    }

    fn misfit(&self, cause: ImportError) -> ImportError {
        error!("the rule at {} does not fit: {cause}", self.place)
    }
}

/// What a tensor depends on. The later wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Origin {
    Constants,
    Weights,
    Data,
}

fn origins(graph: &Graph) -> Vec<Origin> {
    let own = |source: &Source| match source {
        Source::Input { .. } => Origin::Data,
        Source::Parameter { .. } => Origin::Weights,
        Source::Constant | Source::Computed => Origin::Constants,
    };
    let mut origins = graph.tensors.iter().map(|tensor| own(&tensor.source)).collect_vec();
    for operator in &graph.operators {
        let origin = operator.inputs.iter().map(|input| origins[input.index()]).max().unwrap_or(Origin::Constants);
        operator.outputs.iter().for_each(|output| origins[output.index()] = origin);
    }
    origins
}

/// The outputs and the inputs that depend on data start with the batch, and all else is whole. A weight is never taken
/// for a batch, whatever its size.
fn batch_parallel(graph: &Graph, inputs: &[TensorId], outputs: &[TensorType]) -> Result<Notation> {
    let batch = outputs.iter().map(|output| output.shape.first()).all_equal_value().ok().flatten();
    let batch = *batch.ok_or_else(|| error!("its outputs do not all start with one batch dimension"))?;
    let pattern = |first, shape: &[u64]| match shape.len() {
        0 => "()".to_owned(),
        rank => format!("{first}{}", " _".repeat(rank - 1)),
    };
    let origins = origins(graph);
    let input = |(index, input): (usize, &TensorId)| {
        let shape = &graph.tensors[*input].ty.shape;
        match (origins[input.index()], shape.first().copied().unwrap_or(1)) {
            (Origin::Data, size) if size != 1 => Ok(pattern("batch", shape)),
            (Origin::Constants, size) if size != 1 && size == batch => Err(error!(
                "input {index} is a constant of shape {shape:?}, which may or may not start with the batch; write the \
                 rule in factor notation"
            )),
            _ => Ok(pattern("_", shape)),
        }
    };
    let inputs: Vec<_> = inputs.iter().enumerate().map(input).try_collect()?;
    let outputs = outputs.iter().map(|output| pattern("batch", &output.shape)).join(", ");
    Ok(format!("{} -> {outputs}", inputs.join(", ")).parse()?)
}

//! PyTorch's embedding bag, which its exporters write as a `Loop` over the bags.

use itertools::Itertools;
use shardwise_graph::{
    Op,
    ops::{BagPooling, Binary, Gather},
};

use super::{
    proto::Node,
    reader::{Frame, Reader, Value},
};
use crate::{bags::Bag, builder::Builder, error::Result};

/// Beside the pooling, such a loop only counts, slices and collects.
const BOOKKEEPING: &str = "Add Cast CastLike Constant Equal Expand Gather Identity If Less Reshape SequenceInsert Shape \
                           Size Slice Sub Unsqueeze Concat Greater";

impl<'m> Reader<'m> {
    pub fn embedding_bag(&mut self, frame: &Frame<'m>, node: &'m Node) -> Result<Option<Vec<Value>>> {
        let body = nested(node);
        let Some((pooling, pooled)) = pooling(&body) else { return Ok(None) };
        let Some(bag) = operands(&self.builder, frame, &body, pooled) else { return Ok(None) };
        let bags = bag.emit(&mut self.builder, pooling, true)?;
        // TorchScript stacks one output. torch.export carries a counter and a sequence of rows, in either order.
        let count = self.builder.scalar(self.builder.dtype(bag.offsets), self.builder.shape(bags)[0] as f64);
        let carried = node.inputs.iter().skip(2).map(|name| frame.value(name)).collect::<Result<Vec<_>>>()?;
        let (count, rows) = (Value::Tensor(count), Value::Sequence(vec![bags]));
        Ok(match carried[..] {
            [] => Some(vec![Value::Tensor(bags)]),
            [Value::Tensor(_), Value::Sequence(_)] => Some(vec![count, rows]),
            [Value::Sequence(_), Value::Tensor(_)] => Some(vec![rows, count]),
            _ => None,
        })
    }
}

fn nested(node: &Node) -> Vec<&Node> {
    node.subgraphs().flat_map(|graph| &graph.nodes).flat_map(|inner| [vec![inner], nested(inner)].concat()).collect()
}

/// How the loop pools, and the name of what it pools.
fn pooling<'m>(body: &[&'m Node]) -> Option<(BagPooling, &'m str)> {
    let work = body.iter().filter(|node| !BOOKKEEPING.split_whitespace().contains(&&*node.op_type));
    let kinds = work.clone().map(|node| node.op_type.as_str()).sorted().collect_vec();
    let pooling = match kinds[..] {
        ["ReduceSum"] | ["Mul", "ReduceSum"] => BagPooling::Sum,
        // torch.export divides a sum for the last bag.
        ["ReduceMean"] | ["Div", "ReduceMean", "ReduceSum"] => BagPooling::Mean,
        ["ReduceMax"] => BagPooling::Max,
        _ => return None,
    };
    Some((pooling, work.into_iter().find(|node| node.op_type.starts_with("Reduce"))?.inputs.first()?))
}

fn operands(builder: &Builder, frame: &Frame, body: &[&Node], pooled: &str) -> Option<Bag> {
    let producer = |name: &str| body.iter().find(|node| node.outputs.iter().any(|output| output == name));
    let inputs = |name: &str, kind: &str| {
        producer(name).filter(|node| node.op_type == kind && !node.inputs.is_empty()).map(|node| &node.inputs[..])
    };
    // For a maximum, torch.export slices the last bag in a branch of its own.
    let pooled = producer(pooled)?.subgraphs().find_map(|branch| branch.output_names().next()).unwrap_or(pooled);
    let outer = |name: &str| frame.tensor(name).ok();
    let bag = if let Some([rows, start, ..]) = inputs(pooled, "Slice") {
        let rows = outer(rows)?;
        let (rows, weights) = builder.binary(rows, Binary::Mul).map_or((rows, None), |[rows, it]| (rows, Some(it)));
        let (Op::Gather(Gather { dimension: 0, .. }), &[table, indices]) = builder.producer(rows)? else { return None };
        Bag { table, indices, weights, offsets: outer(&inputs(start, "Slice")?[0])? }
    } else {
        let (rows, weights) = match inputs(pooled, "Mul") {
            Some([rows, column]) => (&**rows, Some(outer(&inputs(&inputs(column, "Unsqueeze")?[0], "Slice")?[0])?)),
            _ => (pooled, None),
        };
        let [table, row] = inputs(rows, "Gather")? else { return None };
        let [indices, start, ..] = inputs(row, "Slice")? else { return None };
        let offsets = outer(&inputs(&inputs(start, "Unsqueeze")?[0], "Gather")?[0])?;
        Bag { table: outer(table)?, indices: outer(indices)?, weights, offsets }
    };
    (builder.rank(bag.indices) == 1 && matches!(builder.shape(bag.offsets), &[count] if count > 1)).then_some(bag)
}

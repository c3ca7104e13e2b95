//! A strategy as users write it: into how many pieces each dimension of each input is cut.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `[[2, 4], [4, 1]]` on a matmul cuts rows 2 ways and the contracted dimension 4 ways. An operator whose input is a
/// list nests one level deeper: `[[[2, 1], [2, 1]]]`.
///
/// The order breaks ties in cost: the larger product of cuts comes first, then the lexicographically larger.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Cuts(Nesting);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a strategy: a list of cut counts for each input")]
enum Nesting {
    Tensors(Vec<Vec<u64>>),
    List([Vec<Vec<u64>>; 1]),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("'{0}' is not a strategy: write a cut count for each dimension of each input, such as [[2, 4], [4, 1]]")]
pub struct CutsError(String);

impl Cuts {
    pub fn new(per_input: Vec<Vec<u64>>, is_list: bool) -> Self {
        Self(if is_list { Nesting::List([per_input]) } else { Nesting::Tensors(per_input) })
    }

    /// The counts of each tensor, whether or not they are in a list.
    pub fn per_input(&self) -> Vec<Vec<u64>> {
        self.counts().to_vec()
    }

    pub fn is_list(&self) -> bool {
        matches!(self.0, Nesting::List(_))
    }

    fn counts(&self) -> &[Vec<u64>] {
        let (Nesting::Tensors(counts) | Nesting::List([counts])) = &self.0;
        counts
    }

    fn product(&self) -> u128 {
        self.counts().iter().flatten().fold(1, |product, &count| product.saturating_mul(count.into()))
    }
}

impl Ord for Cuts {
    fn cmp(&self, other: &Self) -> Ordering {
        (other.product(), other.counts(), other.is_list()).cmp(&(self.product(), self.counts(), self.is_list()))
    }
}

impl PartialOrd for Cuts {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for Cuts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.counts();
        f.pad(&if self.is_list() { format!("[{counts:?}]") } else { format!("{counts:?}") })
    }
}

impl FromStr for Cuts {
    type Err = CutsError;

    /// Reads brackets or Python's tuples, with or without trailing commas.
    fn from_str(text: &str) -> Result<Self, CutsError> {
        let brackets = text.replace('(', "[").replace(')', "]");
        let json = brackets.split(',').map(str::trim).join(",").replace(",]", "]");
        serde_json::from_str(&json).map_err(|_| CutsError(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cuts(text: &str) -> Cuts {
        text.parse().unwrap()
    }

    #[test]
    fn brackets_and_tuples_read_alike() {
        assert_eq!(cuts(" ((2, 4), (4, 1), ) "), Cuts::new(vec![vec![2, 4], vec![4, 1]], false));
        assert_eq!(cuts("((8,),)"), cuts("[[8]]"));
        assert_eq!(cuts("((8, 1), ())").per_input(), [vec![8, 1], vec![]]);
    }

    #[test]
    fn nesting_is_part_of_equality() {
        let (list, flat) = (cuts("[[[2,1],[2,1]]]"), cuts("[[2,1],[2,1]]"));
        assert_ne!(list, flat);
        assert_ne!(list.cmp(&flat), Ordering::Equal);
        assert_eq!(list.per_input(), flat.per_input());
        assert_eq!(list.to_string(), "[[[2, 1], [2, 1]]]");
        assert_eq!(serde_json::to_string(&list).unwrap(), "[[[2,1],[2,1]]]");
    }

    #[test]
    fn what_is_no_strategy_is_refused() {
        for text in ["", "8", "[8, 1]", "[[2 4]]", "[[-1]]", "[[1.5]]", "[[1], [[1]]]", "[[[[1]]]]", "[[1,,2]]", "[[1]"]
        {
            assert_eq!(text.parse::<Cuts>(), Err(CutsError(text.to_owned())));
        }
    }

    #[test]
    fn larger_products_come_first_and_then_larger_counts() {
        let order = ["[[2,2],[2,2]]", "[[8,1],[1,1]]", "[[1,1],[1,8]]", "[[1,1],[1,1]]"].map(cuts);
        assert!(order.is_sorted_by(|a, b| a < b));
    }
}

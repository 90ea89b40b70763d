//! The things that can be said of an operator.

/// One fact about what an operator does. The table in `operators.rs` says which operators have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property {
    // How the result comes from the inputs.
    /// Picks or rearranges values without computing, so that rounding before or after is the same.
    Moves,
    /// Changes the element type.
    Casts,
    /// Reads its input's shape, and none of its values.
    ReadsOnlyShape,
    /// The inputs after the first give only the result's shape, or the part to take.
    TakesShape,
    /// Plain arithmetic, which makes lengths and positions from other lengths and positions.
    Arithmetic,
    /// Adds or subtracts its inputs.
    Adds,
    /// Shifts, scales or limits its input.
    Adjusts,
    /// Compares its inputs.
    Compares,
    /// Turns scores into probabilities, or into their logarithms.
    TakesScores,
    /// Its floats are whole numbers, or belong to such.
    GivesCounts,

    // Weights.
    /// Sums products of its inputs, as layers with weights do.
    Layer,
    /// A constant at this input is a weight.
    WeightAt(usize),
    /// This input is added to the attention scores inside the operator.
    MaskAt(usize),
    /// Its result is still the weight that went in.
    PassesWeight,

    // Precision.
    /// A small error in an input can make a large one in the result.
    AmplifiesErrors,
    /// The inputs after the first are scales or coordinates, which must be exact.
    ExactParameters,
    /// This input holds coordinates, which may be large and differ by little.
    CoordinatesAt(usize),
    /// Its input is a ratio, as that of an imaginary part to a real one.
    TakesRatio,
    /// The result is infinite where its input is 1 or -1.
    InfiniteAtOne,
    /// The result is infinite where this input is zero.
    InfiniteAtZero(usize),

    // Range.
    /// The result is of ordinary size whatever goes in.
    Bounds,
    /// The result is the same for an infinite input as for a large one.
    Saturates,
    /// How the result's range follows from those of the inputs, where no other property says so.
    Scales(RangeRule),
    /// Brings a huge or a tiny input back to ordinary size, and so needs it intact.
    NeedsRange,

    // Half precision.
    /// Accepts float16 on paper, but loses too much in it or has no such kernel anywhere.
    NeedsFloat32,
    /// ONNX Runtime's float16 kernel throws when the `reduction` attribute asks for one.
    ReducesOnlyFloat32,
    /// Without a `dtype`, the result has the input's type, although the signature does not say so.
    InheritsType,
    /// Its float16 kernel is wrong or missing in a version of WebGPU that transformers.js ships.
    FaultyInHalf,

    // Static quantization.
    /// It can stand between DequantizeLinear and QuantizeLinear nodes, which are placed by this rule.
    Qdq(QdqRule),
}

/// How the range of a result follows from those of the inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RangeRule {
    /// It has all magnitudes of the first input.
    Copy,
    /// It has some of them.
    Part,
    /// It repeats an attribute.
    Fill,
    /// It picks from its inputs, or adds or averages a few of them.
    Join,
    Least,
    Greatest,
    Clip,
    Product,
    Quotient,
    Inverse,
    Root,
    Power,
    /// It adds up any number of values.
    Total,
    RunningTotal,
    TotalOfSquares,
    Exponential,
    /// It is of ordinary size whatever goes in.
    Bounded,
    /// It normalizes by stored statistics.
    StoredNorm,
    Layer,
    /// A huge input is taken to give a huge result, and any other an ordinary one.
    Unknown,
}

impl RangeRule {
    /// Whether the result can be far from 1 because an input is.
    pub fn follows_inputs(self) -> bool {
        !matches!(
            self,
            Self::Fill | Self::Exponential | Self::Bounded | Self::StoredNorm | Self::Unknown
        )
    }
}

/// Which of an operator's values static quantization turns to codes, and with which ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QdqRule {
    /// Its input, its weight, any bias and its output.
    Weighted,
    /// Each float input and output has a range of its own.
    OwnRanges,
    /// The output has the range of the input, if that is quantized.
    KeepsRange,
    /// The pass has a rule for this operator alone.
    Special,
}

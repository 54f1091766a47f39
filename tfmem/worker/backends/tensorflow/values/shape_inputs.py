"""Which inputs of an op steer the run: a shape, a count or a predicate."""

# Ops that size their output by reading a result back from the card.
COUNTING = {
    "SparseFillEmptyRows": (0, 2),
    "SparseSlice": (0, 2, 3, 4),
    "Unique": (0,),
    "UniqueV2": (0,),
    "UniqueWithCounts": (0,),
    "UniqueWithCountsV2": (0,),
    "Where": (0,),
}
BRANCHES = ("If", "StatelessIf")
LOOPS = ("While", "StatelessWhile")

STEERING: dict[str, tuple[int, ...]] = {
    **COUNTING,
    **dict.fromkeys([*BRANCHES, "Case", "StatelessCase", "Fill", "Empty"], (0,)),
    **dict.fromkeys(["RandomUniform", "RandomUniformInt", "RandomStandardNormal"], (0,)),
    **dict.fromkeys(["StatelessRandomUniformV2", "StatelessRandomNormalV2"], (0,)),
    **dict.fromkeys(["Reshape", "Tile", "BroadcastTo", "Pad", "PadV2", "OneHot"], (1,)),
    **dict.fromkeys(["Sum", "Mean", "Max", "Transpose", "SplitV", "TopKV2"], (1,)),
    **dict.fromkeys(["DynamicPartition", "SegmentSum", "SegmentMean", "SegmentMax"], (1,)),
    **dict.fromkeys(["ResizeBilinear", "ResizeNearestNeighbor", "Bincount", "SparseToDense"], (1,)),
    **dict.fromkeys(["TensorListReserve", "DenseBincount"], (1,)),
    **dict.fromkeys(["UnsortedSegmentSum", "UnsortedSegmentMax", "ScatterNd"], (2,)),
    **dict.fromkeys(["SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"], (2,)),
    **dict.fromkeys(["NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5"], (0, 1)),
    **dict.fromkeys(["CTCGreedyDecoder", "CTCBeamSearchDecoder"], (1,)),
    **dict.fromkeys(["CTCLoss", "CTCLossV2"], (1, 2, 3)),
    # Ragged and sparse tensors keep their shapes in tensors of indices.
    **dict.fromkeys(["RaggedGather", "RaggedTensorToSparse", "RaggedTensorToVariant"], (0,)),
    "RaggedBincount": (0, 2),
    "RaggedRange": (0, 1, 2),
    "RaggedTensorToTensor": (0, 3),
    "SparseBincount": (0, 2, 3),
    "StringNGrams": (1,),
    "BroadcastGradientArgs": (0, 1),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "StridedSlice": (1, 2, 3),
    "StridedSliceGrad": (0, 1, 2, 3),
}
KNOWN_WITHOUT_VALUES = {"Const", "Shape", "ShapeN", "Size", "Rank", "VariableShape"}

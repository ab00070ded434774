"""Operators that always run on the host: random numbers, text, and classical models."""

from tvm_prep.ops.record import (
    Operator,
    Trait,
    define,
    light,
)

define(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    Operator(cost=light, traits=Trait.RANDOM),
)
define(
    "ImageDecoder RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
    Operator(cost=light),
)
# The linear models, trees and support vector machines have no record, so their work is estimated.
define(
    """
    ArrayFeatureExtractor Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer Imputer
    LabelEncoder Normalizer OneHotEncoder Scaler ZipMap
    """,
    Operator(cost=light),
    "ai.onnx.ml",
)

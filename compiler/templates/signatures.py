"""The template functions that exist, and the Go types of their parameters.

This is separate from `functions` so that a template can be checked without importing any of them.
"""

from typing import NamedTuple


class FunctionSignature(NamedTuple):
    """The types of the required parameters, and the type of any further arguments."""

    required: tuple[str, ...]
    variadic: str | None

    @classmethod
    def parse(cls, text: str) -> "FunctionSignature":
        """Read a list of types such as "string any..."."""
        kinds = text.split()
        variadic = kinds.pop().removesuffix("...") if text.endswith("...") else None
        return cls(tuple(kinds), variadic)


# Each key lists parameter types, and its value lists the functions that take them.
_BY_PARAMETERS = {
    "": "hello now uuidv4",
    "any": """add1 add1f ago ceil deepCopy duration durationRound empty float64 floor htmlDate int int64 kindOf len
        mustDeepCopy mustToJson mustToPrettyJson mustToRawJson not sortAlpha toDecimal toJson toPrettyJson toRawJson
        toString toStrings typeOf""",
    "any...": "add addf all any cat coalesce dict dig html js list print println quote squote tuple urlquery",
    "any any": "deepEqual div ge gt has le lt mod mustHas ne sub",
    "any any...": "and biggest call default divf index max maxf min minf mul mulf or subf",
    "any any any...": "eq",
    "any any bool": "ternary",
    "any int float...": "round",
    "any string": "htmlDateInZone",
    "dict": "urlJoin values",
    "dict...": "keys",
    "dict dict...": "merge mergeOverwrite mustMerge mustMergeOverwrite",
    "dict string": "get hasKey unset",
    "dict string...": "omit pick",
    "dict string any": "set",
    "int": "randAlpha randAlphaNum randAscii randBytes randNumeric until",
    "int...": "seq",
    "int int": "randInt",
    "int int int": "untilStep",
    "int int string": "abbrevboth substr",
    "int list": "chunk mustChunk",
    "int string": "abbrev indent nindent repeat trunc wrap",
    "int string string": "wrapWith",
    "int string string string string": "derivePassword",
    "list": """compact first initial last mustCompact mustFirst mustInitial mustLast mustRest mustReverse mustUniq rest
        reverse uniq""",
    "list...": "concat",
    "list any": "append mustAppend mustPrepend mustPush prepend push",
    "list any...": "mustSlice mustWithout slice without",
    "string": """adler32sum atoi b32dec b32enc b64dec b64enc base bcrypt camelcase clean dir ext fail fromJson
        genPrivateKey initials isAbs kebabcase lower mustFromJson nospace osBase osClean osDir osExt osIsAbs
        regexQuoteMeta semver sha1sum sha256sum sha512sum shuffle snakecase swapcase title trim untitle upper
        urlParse""",
    "string any": "date join kindIs typeIs typeIsLike",
    "string any...": "printf",
    "string any any int": "genSelfSignedCert",
    "string any any int any": "genSignedCert",
    "string any any int any string": "genSignedCertWithKey",
    "string any any int string": "genSelfSignedCertWithKey",
    "string any string": "dateInZone date_in_zone",
    "string dict...": "pluck",
    "string int": "genCA",
    "string int string": "genCAWithKey splitn",
    "string string": """buildCustomCert contains decryptAES encryptAES hasPrefix hasSuffix htpasswd mustRegexFind
        mustRegexMatch mustToDate regexFind regexMatch semverCompare split splitList toDate trimAll trimPrefix
        trimSuffix trimall""",
    "string string int": "mustRegexFindAll mustRegexSplit plural regexFindAll regexSplit",
    "string string string": """mustRegexReplaceAll mustRegexReplaceAllLiteral regexReplaceAll regexReplaceAllLiteral
        replace""",
    "string time": "dateModify date_modify mustDateModify must_date_modify",
    "time": "unixEpoch",
}

SIGNATURES = {name: FunctionSignature.parse(key) for key, names in _BY_PARAMETERS.items() for name in names.split()}

IMPURE = frozenset(
    {"now", "ago", "durationRound", "uuidv4", "shuffle", "bcrypt", "htpasswd", "encryptAES"}
    # These print the current time when their argument is not a time.
    | {"date", "dateInZone", "date_in_zone", "htmlDate", "htmlDateInZone"}
    | {name for name in SIGNATURES if name.startswith(("rand", "gen"))}
)
MUTATING = frozenset({"set", "unset", "merge", "mergeOverwrite", "mustMerge", "mustMergeOverwrite"})

UNSUPPORTED = {
    **dict.fromkeys(("env", "expandenv"), "templates cannot read the environment; pass the value as a var"),
    "getHostByName": "templates cannot use the network",
    **dict.fromkeys(("toYaml", "fromYaml", "required", "include", "tpl", "lookup"), "it belongs to Helm, not to Sprig"),
}

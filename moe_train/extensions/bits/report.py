"""What the report of a run on bits shows beside the usual."""

from moe_train.analysis.report.additions import Additions, Headline


class BitAdditions(Additions):
    headlines = (
        Headline("val/bits_per_byte_raw", "bits a byte, raw"),
        Headline("val/bits_per_byte_compressed", "compressed"),
        Headline("val/baseline_bits_per_byte", "order-0"),
    )

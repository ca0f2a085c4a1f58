from benchmarks import summary


def test_a_fallen_ratio_fails_the_comparison_and_noise_does_not():
    def run(*ratios):
        return [{"work": "roi_align", "case": str(number), "ratio": ratio} for number, ratio in enumerate(ratios)]

    assert summary.fallen(run(9, 7, 30), {"records": run(10, 10)}) == ["roi_align 1: 10.00x fell to 7.00x"]
    assert "no case in common" in summary.fallen(run(9), {"records": []})[0]

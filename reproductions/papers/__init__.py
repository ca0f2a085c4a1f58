from reproductions.papers import dapro, rpa

PAPERS = {paper.name: paper for paper in (dapro.PAPER, rpa.PAPER)}

"""RoIAlign as ONNX's `RoiAlign`, which needs opset 16 or later."""

import torch
from torch import Tensor

from daod_kernels.dispatch import sum_dtype
from daod_kernels.onnx_export import node
from daod_kernels.roi_align.geometry import Grid, Pyramid, as_rois, poolable


def pool(pyramid: Pyramid, boxes: Tensor, grid: Grid) -> Tensor:
    """Record one `RoiAlign` node for each level. Each is given all boxes, so that no shape depends on values.

    A box that a node is not to pool is shrunk to a point there, which costs little, and its result is not used.
    """
    if pyramid.extents is not None:
        raise ValueError("extents cannot be exported to ONNX, whose RoiAlign reads whole maps")
    first_level = pyramid.levels[0]
    dtype = sum_dtype(first_level)
    rois = as_rois(boxes, first_level).to(dtype)
    images, corners = rois[:, 0], rois[:, 1:]
    chosen = pyramid.level_of(corners)
    result = rois.new_zeros(())
    for index, (level, scale) in enumerate(zip(pyramid.levels, pyramid.scales(grid), strict=True)):
        own = (chosen == index) & poolable(images, corners * scale, level.shape[0])
        if grid.aligned and grid.sampling_ratio <= 0:  # a box with a negative side has no samples
            own = own & (corners[:, 2:] >= corners[:, :2]).all(1)
        pooled = node(
            "RoiAlign",
            [level.to(dtype), corners.where(own[:, None], 0), images.where(own, 0).long()],
            dtype,
            [rois.shape[0], level.shape[1], grid.rows, grid.columns],
            coordinate_transformation_mode="half_pixel" if grid.aligned else "output_half_pixel",
            output_height=grid.rows,
            output_width=grid.columns,
            sampling_ratio=max(grid.sampling_ratio, 0),
            spatial_scale=scale,
        )
        result = torch.where(own[:, None, None, None], pooled, result)
    return result.to(first_level.dtype)

from tests import needs

needs.module("warp.audio")

from tests import needs

needs.module("av")

"""The parameter structures of the CUPTI calls that we make, as of CUPTI 13.0.

Later versions only append fields, and `structSize` tells them which ones we know.
"""

import ctypes
from functools import cache
from typing import Any

_TYPES = {
    "ptr": ctypes.c_void_p,
    "str": ctypes.c_char_p,
    "size": ctypes.c_size_t,
    "enum": ctypes.c_int,
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
}
_HOST, _RANGE, _SAMPLER = "ptr:pHostObject", "ptr:pRangeProfilerObject", "ptr:pPmSamplingObject"
_IMAGE = "ptr:pCounterDataImage size:counterDataImageSize"
_AVAILABILITY = "size:counterAvailabilityImageSize ptr:pCounterAvailabilityImage"

# By function, without "cupti". Each starts with structSize and pPriv.
FIELDS = {
    "ProfilerInitialize": "",
    "ProfilerDeInitialize": "",
    "ProfilerGetCounterAvailability": f"ptr:ctx {_AVAILABILITY}",
    "DeviceGetChipName": "size:deviceIndex str:pChipName",
    "ProfilerHostInitialize": "enum:profilerType str:pChipName ptr:pCounterAvailabilityImage "
    + _HOST,
    "ProfilerHostDeinitialize": _HOST,
    "ProfilerHostGetSupportedChips": "size:numChips ptr:ppChipNames",
    "ProfilerHostGetBaseMetrics": f"{_HOST} enum:metricType ptr:ppMetricNames size:numMetrics",
    "ProfilerHostGetSubMetrics": f"{_HOST} enum:metricType str:pMetricName size:numOfSubmetrics "
    "ptr:ppSubMetrics",
    "ProfilerHostGetMetricProperties": f"{_HOST} str:pMetricName str:pDescription str:pHwUnit "
    "str:pDimUnit enum:metricType",
    "ProfilerHostConfigAddMetrics": f"{_HOST} ptr:ppMetricNames size:numMetrics",
    "ProfilerHostGetConfigImageSize": f"{_HOST} size:configImageSize",
    "ProfilerHostGetConfigImage": f"{_HOST} size:configImageSize ptr:pConfigImage",
    "ProfilerHostGetNumOfPasses": "size:configImageSize ptr:pConfigImage size:numOfPasses",
    "ProfilerHostEvaluateToGpuValues": f"{_HOST} {_IMAGE} size:rangeIndex ptr:ppMetricNames "
    "size:numMetrics ptr:pMetricValues",
    "RangeProfilerEnable": f"ptr:ctx {_RANGE}",
    "RangeProfilerDisable": _RANGE,
    "RangeProfilerGetCounterDataSize": f"{_RANGE} ptr:pMetricNames size:numMetrics "
    "size:maxNumOfRanges u32:maxNumRangeTreeNodes size:counterDataSize",
    "RangeProfilerCounterDataImageInitialize": f"{_RANGE} size:counterDataSize ptr:pCounterData",
    "RangeProfilerSetConfig": f"{_RANGE} size:configSize ptr:pConfig size:counterDataImageSize "
    "ptr:pCounterDataImage enum:range enum:replayMode size:maxRangesPerPass u16:numNestingLevels "
    "u16:minNestingLevel size:passIndex u16:targetNestingLevel",
    "RangeProfilerStart": _RANGE,
    "RangeProfilerStop": f"{_RANGE} size:passIndex size:targetNestingLevel u8:isAllPassSubmitted",
    "RangeProfilerPushRange": f"{_RANGE} str:pRangeName",
    "RangeProfilerPopRange": _RANGE,
    "RangeProfilerDecodeData": f"{_RANGE} size:numOfRangeDropped",
    "RangeProfilerGetCounterDataInfo": f"{_IMAGE} size:numTotalRanges",
    "PmSamplingGetCounterAvailability": f"size:deviceIndex {_AVAILABILITY}",
    "PmSamplingEnable": f"size:deviceIndex {_SAMPLER}",
    "PmSamplingDisable": _SAMPLER,
    "PmSamplingSetConfig": f"{_SAMPLER} size:configSize ptr:pConfig size:hardwareBufferSize "
    "u64:samplingInterval enum:triggerMode enum:hwBufferAppendMode",
    "PmSamplingGetCounterDataSize": f"{_SAMPLER} ptr:pMetricNames size:numMetrics u32:maxSamples "
    "size:counterDataSize",
    "PmSamplingCounterDataImageInitialize": f"{_SAMPLER} size:counterDataSize ptr:pCounterData",
    "PmSamplingStart": _SAMPLER,
    "PmSamplingStop": _SAMPLER,
    "PmSamplingDecodeData": f"{_SAMPLER} {_IMAGE} enum:decodeStopReason u8:overflow",
    "PmSamplingGetCounterDataInfo": f"{_IMAGE} size:numTotalSamples size:numPopulatedSamples "
    "size:numCompletedSamples",
    "PmSamplingCounterDataGetSampleInfo": f"{_SAMPLER} {_IMAGE} size:sampleIndex "
    "u64:startTimestamp u64:endTimestamp",
}
SAYS_SCOPE = 130100
# Appended fields that we need, with the first version that has them.
_LATER = {"ProfilerHostGetMetricProperties": (SAYS_SCOPE, "enum:metricCollectionScope")}
_SUBSCRIBER = "size:structSize str:subscriberName ptr:oldSubscriberName size:oldSubscriberSize"

CONSTANTS = {
    "CUPTI_METRIC_TYPE_COUNTER": 0,
    "CUPTI_METRIC_TYPE_RATIO": 1,
    "CUPTI_METRIC_TYPE_THROUGHPUT": 2,
    "CUPTI_PROFILER_TYPE_RANGE_PROFILER": 0,
    "CUPTI_PROFILER_TYPE_PM_SAMPLING": 1,
    "CUPTI_UserRange": 2,
    "CUPTI_UserReplay": 3,
    "CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_SYSCLK_INTERVAL": 0,
    "CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL": 1,
    "CUPTI_PM_SAMPLING_DECODE_STOP_REASON_COUNTER_DATA_FULL": 1,
    "CUPTI_PM_SAMPLING_HARDWARE_BUFFER_APPEND_MODE_KEEP_OLDEST": 0,
    "CUPTI_ERROR_OUT_OF_MEMORY": 8,
    "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED": 39,
}
CONTEXT_SCOPE = 0  # CUPTI_METRIC_COLLECTION_SCOPE_CONTEXT


@cache
def structure(function: str, version: int = 0) -> tuple[Any, int]:
    """The type, and its `structSize`: the end of the last field, without padding."""
    text = _SUBSCRIBER
    if function != "Subscribe_v2":
        text = f"size:structSize ptr:pPriv {FIELDS[function]}"
    since, later = _LATER.get(function, (0, ""))
    if version >= since:
        text += f" {later}"
    fields = [(name, _TYPES[code]) for code, name in (field.split(":") for field in text.split())]
    made = type(function, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    last = getattr(made, fields[-1][0])
    return made, last.offset + last.size


def parameters(function: str, version: int = 0, **fields: Any) -> Any:
    """An array is passed by its address, so the caller keeps it alive."""
    made, size = structure(function, version)
    result = made(size)
    for name, value in fields.items():
        setattr(result, name, ctypes.addressof(value) if isinstance(value, ctypes.Array) else value)
    return result


def string_array(names: tuple[str, ...]) -> Any:
    return (ctypes.c_char_p * len(names))(*(name.encode() for name in names))


def strings_at(address: int | None, count: int) -> list[str]:
    pointers = (ctypes.c_char_p * count).from_address(address) if address else ()
    return [text.decode() for text in pointers if text]


def image(nbytes: int) -> Any:
    return (ctypes.c_uint8 * nbytes)()
